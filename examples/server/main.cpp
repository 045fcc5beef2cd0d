// Serves a compiled model whose input is one row of tokens, ahead of other work on the GPU:
//
//   sluice compile model.onnx --target cuda -o compiled
//   echo 101 7592 102 | sluice run -- ./serve compiled
//
// Each line of numbers is a request, and its answer is a line with the first output's elements.

#include <sluice/onnx.h>
#include <sluice/share.h>

#include <iostream>
#include <iterator>
#include <sstream>

namespace {

void answer(const sluice::onnx::Session& session, const std::string& request) {
  std::istringstream words(request);
  const std::vector<int64_t> tokens(std::istream_iterator<int64_t>(words), {});
  if (!words.eof()) throw sluice::InputError("a request is a line of whole numbers");
  const auto row = sluice::Tensor::of({1, std::ssize(tokens)}, tokens);
  const sluice::onnx::NamedTensors outputs = session.run({{session.input_names().at(0), row}});
  for (const float value : outputs.at(session.output_names()[0]).to_vector<float>())
    std::cout << value << ' ';
}

void serve(const char* folder) {
  const sluice::onnx::Session session(folder);
  // From here on, jobs of a lower priority wait whenever this thread has work on the GPU.
  const bool is_client = sluice_client_begin(SLUICE_PRIORITY_HIGH, "server") == 0;
  if (!is_client) std::cerr << "serving unscheduled: " << sluice_last_error() << "\n";

  for (std::string request; std::getline(std::cin, request); std::cout << std::endl) {
    try {
      answer(session, request);
    } catch (const sluice::InputError& error) {
      std::cout << "error: " << error.what();
    }
  }
  if (is_client) sluice_client_end();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: serve FOLDER\n";
    return 2;
  }
  try {
    serve(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
