// tokenize_program FOLDER MAX_TOKENS: prints the padding's id, then a line of ids for each text of
// the standard input. The byte 0xff, which UTF-8 never has, ends a text.

#include <iostream>

#include <vit/text/tokenizer.hpp>

int main(int argc, char** argv) try {
  vit::require(argc == 3, "give a folder and the most tokens");
  const vit::Tokenizer tokenizer{vit::ModelFiles(argv[1])};
  std::cout << tokenizer.pad_id() << '\n';
  for (std::string text; std::getline(std::cin, text, '\xff');)
    std::cout << vit::join(tokenizer.encode(text, std::stoi(argv[2])), " ") << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
