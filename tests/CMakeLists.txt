# What the tests need beyond the package: tools that reach into the core, and the emulated GPU.
cmake_minimum_required(VERSION 3.20)
project(meshccl_tests CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(../csrc csrc)

add_executable(fold_tool core/fold_tool.cpp)
target_link_libraries(fold_tool PRIVATE meshccl_kernels)

add_executable(verify_tool core/verify_tool.cpp)
target_link_libraries(verify_tool PRIVATE meshccl_core)

add_library(emulated_driver SHARED
  gpu/emulator/driver.cpp gpu/emulator/kernels.cpp gpu/emulator/device_memory.cpp
  gpu/emulator/streams.cpp gpu/emulator/fibers.cpp)
# Ahead of csrc, so that the kernels get the emulator's primitives.
target_include_directories(emulated_driver BEFORE PUBLIC gpu/emulator)
target_compile_options(emulated_driver PRIVATE -fwrapv -Wno-unknown-pragmas)
target_link_libraries(emulated_driver PUBLIC meshccl_flags PRIVATE ${CMAKE_DL_LIBS})

add_executable(lanes_tool core/lanes_tool.cpp)
target_link_libraries(lanes_tool PRIVATE meshccl_core emulated_driver)

if(TORCH_DIR)
  add_library(emulated_device SHARED gpu/emulator/torch_device.cpp)
  target_link_libraries(emulated_device PRIVATE emulated_driver meshccl_torch)
endif()
