# vit::text is vit::compiled with text. Without SentencePiece and utf8proc it cannot tokenize.

add_library(vit_text STATIC src/text/text_encoder.cpp)
add_library(vit::text ALIAS vit_text)
target_link_libraries(vit_text PUBLIC vit_compiled PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
target_compile_definitions(vit_text PRIVATE nlohmann=vit_nlohmann)
target_compile_options(vit_text PRIVATE ${VIT_OPTIMIZE_FLAGS})
set_target_properties(vit_text PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(NOT VIT_INSTALL)
  set_target_properties(vit_text PROPERTIES EXCLUDE_FROM_ALL ON)  # until something links it
endif()

# Few machines have these libraries and Debian has no static SentencePiece, so an installation takes
# its own copies. This installs those whose names match <pattern>; further arguments go to install().
function(vit_install_text_libraries pattern destination)
  get_property(libraries TARGET vit_text PROPERTY VIT_LIBRARIES)
  list(FILTER libraries INCLUDE REGEX "${pattern}")
  foreach(library IN LISTS libraries)
    file(REAL_PATH "${library}" file)
    cmake_path(GET library FILENAME name)
    install(FILES "${file}" DESTINATION "${destination}" RENAME "${name}" ${ARGN})
  endforeach()
endfunction()

find_path(VIT_SENTENCEPIECE_DIR sentencepiece_processor.h)
find_path(VIT_UTF8PROC_DIR utf8proc.h)
find_library(VIT_SENTENCEPIECE_LIBRARY sentencepiece)
find_library(VIT_UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc)

# SentencePiece's interface has std::string, so it must be built for this C++ library. The answer
# is not cached, so that installing them is enough.
set(usable FALSE)
if(VIT_SENTENCEPIECE_DIR AND VIT_UTF8PROC_DIR AND VIT_SENTENCEPIECE_LIBRARY AND VIT_UTF8PROC_LIBRARY)
  try_compile(usable SOURCE_FROM_CONTENT sentencepiece.cpp [[
    #include <cstdint>
    #include <sentencepiece_processor.h>
    int main() { return sentencepiece::SentencePieceProcessor().Load("").ToString().empty(); }]]
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${VIT_SENTENCEPIECE_DIR}"
    LINK_LIBRARIES "${VIT_SENTENCEPIECE_LIBRARY}" CXX_STANDARD 20 NO_CACHE)
endif()
if(NOT usable)
  target_sources(vit_text PRIVATE src/text/no_tokenizer.cpp)
  set(VIT_WITHOUT_TOKENIZERS ON)
  message(STATUS "SentencePiece or utf8proc is missing or unusable, so vit::text and the programs will refuse text")
  return()
endif()

target_sources(vit_text PRIVATE src/text/clip_bpe.cpp src/text/sentencepiece_models.cpp
  src/text/tokenizer.cpp src/text/tokenizer_files.cpp src/text/unicode.cpp)
target_include_directories(vit_text SYSTEM PRIVATE "${VIT_SENTENCEPIECE_DIR}" "${VIT_UTF8PROC_DIR}")
include(GNUInstallDirs)
foreach(library IN ITEMS "${VIT_SENTENCEPIECE_LIBRARY}" "${VIT_UTF8PROC_LIBRARY}")
  file(REAL_PATH "${library}" file)
  string(REGEX REPLACE "(\\.so\\.[0-9]+)[.0-9]*$" "\\1" file "${file}")  # as the loader names it
  cmake_path(GET file FILENAME name)
  set_property(TARGET vit_text APPEND PROPERTY VIT_LIBRARIES "${file}")
  target_link_libraries(vit_text PRIVATE "$<BUILD_INTERFACE:${library}>"
    "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/vit/${name}>")
endforeach()
