cmake_minimum_required(VERSION 3.16)
project(matmul C)
include(../kernel.cmake)
