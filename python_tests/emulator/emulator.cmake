# The module _emulated: the real bindings, and the CUDA sources compiled as C++ against emulator.h.
set(here ${CMAKE_CURRENT_LIST_DIR})
# build.py keeps this module fresh, and a hash would recompile the bindings after every edit.
set(source_hash "")
add_bindings(_emulated "emulator" LIPKERN_CUDA)
target_sources(_emulated PRIVATE ${cuda_sources} ${here}/scheduler.cpp ${here}/instructions.cpp)
target_include_directories(_emulated PRIVATE ${here})
target_compile_options(_emulated PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wno-unknown-pragmas)

# The module runs only where it was built. The bindings stay unoptimised, since they are slow to compile.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native has_march_native)
if(has_march_native)
  set(native -march=native)
endif()
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O2;${native}")
set_source_files_properties(${here}/scheduler.cpp ${here}/instructions.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;${native}")
