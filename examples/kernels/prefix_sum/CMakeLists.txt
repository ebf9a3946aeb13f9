cmake_minimum_required(VERSION 3.16)
project(prefix_sum C)
include(../kernel.cmake)
