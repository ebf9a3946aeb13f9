# Shared by the examples: each is one C file, built for the arch that the pipeline names.
add_executable(kernel kernel.c)
target_link_libraries(kernel m)
if(ARCH STREQUAL "unrolled")
  target_compile_options(kernel PRIVATE -funroll-loops)
endif()
