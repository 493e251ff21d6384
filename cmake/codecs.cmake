# Adds to vit::compiled a decoder for each image library that is found. stb_image reads the rest.
# VIT_CODEC_LIBRARIES: the files that a program then needs, such as libjpeg.so.62.

include(CheckCXXSymbolExists)
set(VIT_CODEC_LIBRARIES "")

# SYMBOL is one that an older or another library of the same name lacks.
function(vit_add_codec name description)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "HEADER;SYMBOL" "LIBRARIES")
  string(TOUPPER ${name} codec)
  option(VIT_${codec} "Use ${description} if it is found" ON)
  if(NOT VIT_${codec})
    return()
  endif()

  find_path(VIT_${codec}_INCLUDE_DIR ${arg_HEADER})
  set(CMAKE_REQUIRED_INCLUDES "${VIT_${codec}_INCLUDE_DIR}")
  set(CMAKE_REQUIRED_LIBRARIES "")
  foreach(library IN LISTS arg_LIBRARIES)
    find_library(VIT_${library}_LIBRARY ${library})
    list(APPEND CMAKE_REQUIRED_LIBRARIES "${VIT_${library}_LIBRARY}")
  endforeach()
  if(NOT "${CMAKE_REQUIRED_INCLUDES};${CMAKE_REQUIRED_LIBRARIES}" MATCHES "-NOTFOUND")
    set(CMAKE_REQUIRED_QUIET ON)
    check_cxx_symbol_exists(${arg_SYMBOL} "stdio.h;${arg_HEADER}" VIT_${codec}_WORKS)
  endif()
  if(NOT VIT_${codec}_WORKS)
    unset(VIT_${codec}_WORKS CACHE)  # to look again after an upgrade
    message(STATUS "vit is built without ${description}")
    return()
  endif()

  target_sources(vit_compiled PRIVATE src/codecs/${name}.cpp)
  target_include_directories(vit_compiled SYSTEM PRIVATE "${CMAKE_REQUIRED_INCLUDES}")
  set_property(SOURCE src/pixels.cpp APPEND PROPERTY COMPILE_DEFINITIONS VIT_WITH_${codec})
  if("-O3" IN_LIST VIT_OPTIMIZE_FLAGS)  # the time is spent in the library
    set_property(SOURCE src/codecs/${name}.cpp PROPERTY COMPILE_OPTIONS -O2)
  endif()
  foreach(library IN LISTS CMAKE_REQUIRED_LIBRARIES)
    target_link_libraries(vit_compiled PRIVATE "$<BUILD_INTERFACE:${library}>")
    # By the name that has its ABI's version, which needs no development package.
    file(REAL_PATH "${library}" file)
    cmake_path(GET file FILENAME file)
    if(file MATCHES "^.+\\.so\\.[0-9]+")
      list(APPEND VIT_CODEC_LIBRARIES "${CMAKE_MATCH_0}")
    else()
      cmake_path(GET library FILENAME file)
      list(APPEND VIT_CODEC_LIBRARIES "${file}")
    endif()
  endforeach()
  return(PROPAGATE VIT_CODEC_LIBRARIES)
endfunction()

vit_add_codec(jpeg "libjpeg-turbo, for faster JPEG"
  HEADER jpeglib.h SYMBOL jpeg_skip_scanlines LIBRARIES jpeg)
vit_add_codec(webp "libwebp, for WebP"
  HEADER webp/demux.h SYMBOL WebPDemuxGetFrame LIBRARIES webpdemux webp)
vit_add_codec(tiff "libtiff 4.5 or later, for TIFF"
  HEADER tiffio.h SYMBOL TIFFClientOpenExt LIBRARIES tiff)
vit_add_codec(heif "libheif 1.15 or later, for HEIC and AVIF"
  HEADER libheif/heif.h SYMBOL heif_get_decoder_descriptors LIBRARIES heif)
