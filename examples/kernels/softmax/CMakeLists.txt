cmake_minimum_required(VERSION 3.16)
project(softmax C)
include(../kernel.cmake)
