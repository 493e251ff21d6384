// vit_engine._core: the library's calls on one batch, without the GIL. The package around it checks
// Python's inputs, cuts them into batches and allocates the results.

#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <vit/hub.hpp>
#include <vit/text.hpp>
#include <vit/vit.hpp>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace {

namespace nb = nanobind;
using vit::Index;
using vit::Tensor;
using Model = vit::VisionTransformer;

using Input = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Pixels = nb::ndarray<const std::uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Source = std::variant<nb::bytes, Pixels, vit::Path>;  // bytes would pass for a path too

/// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack, which
/// aborts in a destructor. Such a thread sleeps here instead, as it does from Python 3.14 on.
void take_gil(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

struct WithoutGil {
  PyThreadState* thread = PyEval_SaveThread();
  ~WithoutGil() { take_gil(thread); }
};

struct WithGil {
  explicit WithGil(PyThreadState* thread) { take_gil(thread); }
  ~WithGil() { PyEval_SaveThread(); }
};

/// Keeps the library usable in the child of a `fork`, which inherits its locks but not its threads.
struct Fork {
  static inline std::atomic<int> running_calls = 0;
  static inline thread_local int own_calls = 0;  // a GPU's driver may fork inside one

  /// Python forks with the GIL held, so no new call begins during this wait.
  static void prepare() {
    while (running_calls > own_calls) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
};

/// A scope without the GIL, which a `fork` waits for.
class NativeCall {
 public:
  NativeCall() {
    ++Fork::running_calls;
    ++Fork::own_calls;
    released_.emplace();
  }
  ~NativeCall() {  // before it waits for the GIL
    --Fork::own_calls;
    --Fork::running_calls;
  }

 private:
  std::optional<WithoutGil> released_;
};

vit::DType precision_named(const std::string& name) {
  for (const vit::DType dtype : {vit::DType::f32, vit::DType::bf16, vit::DType::i8})
    if (name == vit::text(dtype)) return dtype;
  throw std::invalid_argument("precision must be 'fp32', 'bf16' or 'int8', not '" + name + "'");
}

/// A message may hold a file's name, which need not be UTF-8.
nb::object to_python(const std::string& message) {
  return nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "backslashreplace");
}

/// Lets Ctrl-C end a download, and logs the reasons for its waits.
class Observer : public vit::DownloadObserver {
 public:
  void notice(const std::string& message) override {
    const WithGil gil(thread_);
    nb::module_::import_("logging")
        .attr("getLogger")("vit_engine")
        .attr("warning")(to_python(vit::printable(message)));
  }

  bool is_cancelled() const override {
    // Each wait for the GIL can take milliseconds, and libcurl asks after every block.
    const auto now = std::chrono::steady_clock::now();
    if (now < next_check_) return raised_ != nullptr;
    next_check_ = now + std::chrono::milliseconds(100);
    const WithGil gil(thread_);
    if (!raised_ && PyErr_CheckSignals() != 0)
      raised_ = std::make_exception_ptr(nb::python_error());
    return raised_ != nullptr;
  }

  void rethrow_if_interrupted() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  PyThreadState* thread_ = PyThreadState_Get();
  mutable std::chrono::steady_clock::time_point next_check_;
  mutable std::exception_ptr raised_;  // by a signal's handler
};

vit::Path download(vit::FunctionRef<vit::Path(Observer&)> find) {
  Observer observer;
  vit::Path folder;
  try {
    const WithoutGil released;  // a fork need not wait for a download
    folder = find(observer);
  } catch (const vit::Error&) {
    observer.rethrow_if_interrupted();
    throw;
  }
  observer.rethrow_if_interrupted();
  return folder;
}

vit::Path find_model(const vit::Path& name, bool with_text) {
  return download([&](Observer& observer) {
    return vit::find_model(vit::utf8(name), observer,
                           with_text ? vit::fetch_text_model_files : vit::fetch_model_files);
  });
}

template <class Tower>
Tower load(const vit::Path& folder, const std::optional<std::string>& precision,
           const std::string& device, bool map_weights) {
  const vit::Path base =
      download([&](Observer& observer) { return vit::find_base_model(folder, observer); });
  const NativeCall call;
  vit::LoadOptions options{
      .device = vit::Device::named(device), .map_weights = map_weights, .base_model = base};
  if (precision) options.precision = precision_named(*precision);
  return Tower::load(folder, options);
}

template <class Array>
Tensor wrap(const Array& array) {
  const std::vector<Index> dims(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return Tensor::wrap(const_cast<float*>(array.data()), vit::Shape(dims));
}

/// Reads only fields of `source` that do not change, so it needs no GIL.
Tensor preprocess_one(const Model& model, const Source& source, Index number) {
  if (const auto* path = std::get_if<vit::Path>(&source)) return model.preprocess(*path);
  try {
    if (const auto* bytes = std::get_if<nb::bytes>(&source))
      return model.preprocess_bytes({bytes->c_str(), bytes->size()});
    using enum vit::PixelFormat;
    const auto& pixels = std::get<Pixels>(source);
    const Index channels = pixels.shape(2);
    const vit::PixelFormat format = channels == 1 ? grey : channels == 3 ? rgb : rgba;
    vit::require(channels == vit::channels_of(format), "it has ", channels, " channels");
    return model.preprocess(
        vit::ImageView(pixels.data(), pixels.shape(1), pixels.shape(0), 0, format));
  } catch (const vit::Error& error) {
    vit::fail("image ", number, ": ", error.what());
  }
}

/// `first` is the number of `sources[0]` in errors.
void preprocess(const Model& model, const std::vector<Source>& sources, Index first,
                const Output& out) {
  const NativeCall call;
  const Tensor batch = wrap(out);
  std::vector<std::exception_ptr> errors(sources.size());
  vit::parallel_each(std::ssize(sources), [&](Index i) {
    try {
      batch.slice(i, i + 1).copy_from(preprocess_one(model, sources[i], first + i));
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors)  // the first in the list, whatever the timing
    if (error) std::rethrow_exception(error);
}

/// A method that writes `compute(model, input)` into an array.
auto method(Tensor (*compute)(const Model&, const Tensor&)) {
  return [compute](const Model& model, const Input& input, const Output& out) {
    const NativeCall call;
    wrap(out).copy_from(compute(model, wrap(input)));
  };
}

void embed_texts(const vit::TextEncoder& encoder, const std::vector<std::string>& texts,
                 const Output& out) {
  const NativeCall call;
  wrap(out).copy_from(encoder.embed(texts));
}

void set_zero_shot_head(const vit::TextEncoder& encoder, Model& model,
                        const std::vector<std::string>& labels, const std::string& prompt) {
  const NativeCall call;
  encoder.set_zero_shot_head(model, labels, prompt);
}

void translate_error(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const vit::Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(type), to_python(error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_core, core) {
#ifndef _WIN32
  pthread_atfork(Fork::prepare, nullptr, nullptr);
#endif
  nb::set_leak_warnings(false);  // a daemon thread may still hold a model at exit

  PyObject* error = PyErr_NewExceptionWithDoc("vit_engine.Error",
                                              "The library refused a model, an image or a setting.",
                                              PyExc_RuntimeError, nullptr);
  if (error == nullptr) throw nb::python_error();
  core.attr("Error") = nb::handle(error);
  nb::register_exception_translator(translate_error, error);

  core.def("num_threads", vit::num_threads);
  core.def("set_num_threads", vit::set_num_threads);
  core.def("find_model", find_model);
  core.def("load", load<Model>, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  core.def("load_text", load<vit::TextEncoder>, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  core.attr("DEFAULT_TEMPLATE") = std::string(vit::TextEncoder::kDefaultPrompt);

  const auto input = nb::arg().noconvert();  // or nanobind would copy an array that does not fit
  const auto out = nb::arg().noconvert();
  nb::class_<Model>(core, "Model")
      .def_prop_ro("labels", [](const Model& m) { return m.labels(); })
      .def_prop_ro("device", [](const Model& m) { return m.device().name(); })
      .def_prop_ro("precision", [](const Model& m) { return vit::text(m.precision()); })
      .def_prop_ro("is_regression",
                   [](const Model& m) { return m.problem_type() == vit::ProblemType::regression; })
      .def_prop_ro("input_shape",
                   [](const Model& m) {
                     const vit::ImageSize size = m.config().input_size();
                     return nb::make_tuple(m.config().in_channels, size.height, size.width);
                   })
      .def_prop_ro("features_shape",
                   [](const Model& m) {
                     return nb::make_tuple(m.config().num_tokens(), m.config().embed_dim);
                   })
      .def_prop_ro("embedding_width", [](const Model& m) { return m.config().feature_dim(); })
      .def("set_token_merging", &Model::set_token_merging)
      .def("preprocess", preprocess, nb::arg(), nb::arg(), out)
      .def("logits", method([](const Model& m, const Tensor& x) { return m.forward(x); }), input,
           out)
      .def("predict", method([](const Model& m, const Tensor& x) { return m.predict(x); }), input,
           out)
      .def("scores", method([](const Model& m, const Tensor& x) { return m.scores(x); }), input,
           out)
      .def("embed", method([](const Model& m, const Tensor& x) { return m.embed(x); }), input, out)
      .def("features",
           method([](const Model& m, const Tensor& x) { return m.forward_features(x); }), input,
           out);
  nb::class_<vit::TextEncoder>(core, "TextEncoder")
      .def_prop_ro("embedding_width", &vit::TextEncoder::feature_dim)
      .def("embed", embed_texts, nb::arg(), out)
      .def("set_zero_shot_head", set_zero_shot_head);
}
