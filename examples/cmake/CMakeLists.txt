# Links the bundle that gemmsmith.lock pins. Building needs no GPU, driver or CUDA toolkit.
#
#   export GEMMSMITH_SERVER=http://localhost:8000
#   gemmsmith lock config.json --fuse --m 1,4096     # add --draft if the server has no GPU
#   cmake -B build && cmake --build build && build/example
#
# To build with no server, `gemmsmith push oci://REGISTRY/NAME`, and configure with -DGEMMSMITH_FROM=oci://REGISTRY/NAME.
# With no network, `gemmsmith fetch` first, and configure with -DFETCHCONTENT_SOURCE_DIR_KERNELS=$PWD/kernels.
cmake_minimum_required(VERSION 3.24)
project(example LANGUAGES CXX)

set(GEMMSMITH_LOCK "${CMAKE_CURRENT_SOURCE_DIR}/gemmsmith.lock" CACHE FILEPATH "The lock file")
set(GEMMSMITH_SERVER "$ENV{GEMMSMITH_SERVER}" CACHE STRING "The server, or any mirror of its /v1/blobs")
set(GEMMSMITH_FROM "" CACHE STRING "A registry or mirror for `gemmsmith fetch --from`, in place of the server")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${GEMMSMITH_LOCK}")
file(READ "${GEMMSMITH_LOCK}" lock)
string(JSON sha256 GET "${lock}" sha256)
if(DEFINED ENV{GEMMSMITH_TOKEN})
  set(authorization HTTPHEADER "Authorization: Bearer $ENV{GEMMSMITH_TOKEN}")
endif()

# FetchContent would unpack a file:// mirror's blob where it lies, and fail since it has no suffix.
set(archive "${CMAKE_CURRENT_BINARY_DIR}/${sha256}.tar.gz")
string(REGEX REPLACE "/+$" "" server "${GEMMSMITH_SERVER}")
if(GEMMSMITH_FROM)
  execute_process(COMMAND gemmsmith fetch --lock "${GEMMSMITH_LOCK}" --from "${GEMMSMITH_FROM}" --out "${archive}"
                  COMMAND_ERROR_IS_FATAL ANY)
elseif(NOT FETCHCONTENT_SOURCE_DIR_KERNELS)
  file(DOWNLOAD "${server}/v1/blobs/${sha256}" "${archive}" EXPECTED_HASH SHA256=${sha256} ${authorization})
endif()
include(FetchContent)
FetchContent_Declare(kernels URL "${archive}")
FetchContent_MakeAvailable(kernels)

find_package(Threads REQUIRED)
add_executable(example main.cpp)
target_compile_features(example PRIVATE cxx_std_17)
target_link_libraries(example PRIVATE gemmsmith Threads::Threads ${CMAKE_DL_LIBS})
