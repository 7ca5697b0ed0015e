# The dependencies that are found as files. The installed package includes this too.

# find_package(Torch) adds stray rpaths and asks for a CUDA toolkit. These two libraries are all
# that is linked; CUDA is loaded at run time.
if(NOT TARGET tdserve::torch)
  find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h REQUIRED)
  find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
  find_library(C10_LIBRARY c10 REQUIRED)
  add_library(tdserve::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(tdserve::torch INTERFACE ${TORCH_INCLUDE_DIR})
  target_link_libraries(tdserve::torch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

  find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
  find_library(XXHASH_LIBRARY xxhash REQUIRED)
  add_library(tdserve::xxhash INTERFACE IMPORTED GLOBAL)
  target_include_directories(tdserve::xxhash INTERFACE ${XXHASH_INCLUDE_DIR})
  target_link_libraries(tdserve::xxhash INTERFACE ${XXHASH_LIBRARY})
endif()
