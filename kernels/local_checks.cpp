#include "kernels/local_checks.hpp"

#include <cublas_api.h>

#include "kernels/gpu.hpp"
#include "launcher/base/time.hpp"

namespace gpulaunch::kernels {
namespace {

constexpr std::size_t memory_block = 1U << 30U;
constexpr int burn_size = 8192;

double gigabytes_per_second(std::size_t bytes, double seconds) { return static_cast<double>(bytes) / seconds / 1e9; }

// Every block is written before any is read, so that two addresses for one cell show.
void test_memory(GpuContext& gpu, const std::vector<Buffer>& blocks, LocalResult& result) {
  std::size_t bytes = 0;
  for (const auto& block : blocks) bytes += block.bytes;
  result.memory_bytes = bytes;
  result.fill_rate = result.verify_rate = 0;
  // The first launch of a kernel also loads it, so there are two timings of each way.
  for (const Word flip : {0U, ~0U, 0U, ~0U}) {
    const double filling = gpu.seconds_of([&] {
      for (Word place = 0; place < blocks.size(); ++place) gpu.fill(blocks[place], {place, flip});
    });
    const double checking = gpu.seconds_of([&] {
      for (Word place = 0; place < blocks.size(); ++place)
        gpu.check("check_memory", blocks[place], Filling{place, flip});
    });
    result.fill_rate = std::max(result.fill_rate, gigabytes_per_second(bytes, filling));
    result.verify_rate = std::max(result.verify_rate, gigabytes_per_second(bytes, checking));
    if (auto wrong = gpu.take_verdict(); result.wrong_memory.empty()) result.wrong_memory = std::move(wrong);
  }
}

void test_product(GpuContext& gpu, Product product, LocalResult& result) {
  auto factors = gpu.allocate(std::size_t{2} * product.size * Product::depth * sizeof(std::uint16_t));
  auto answer = gpu.allocate(std::size_t{product.size} * product.size * sizeof(float));
  gpu.launch("fill_factors", {&factors.start, &product});
  gpu.fill(answer, {0});
  gpu.launch("multiply", {&answer.start, &factors.start, &product});
  gpu.check("check_product", answer, product);
  if (const auto wrong = gpu.take_verdict(); !wrong.empty())
    result.wrong_arithmetic = "an exact tensor-core product had " + wrong;
}

class Cublas {
 public:
  Cublas(const Strings& libraries, const GpuContext& gpu)
      : library_(load(libraries)), type_(gpu.compute_major() >= 8 ? CUDA_R_16BF : CUDA_R_16F) {
    succeed(GPULAUNCH_SYMBOL(library_, cublasCreate_v2)(&handle_));
    succeed(GPULAUNCH_SYMBOL(library_, cublasSetStream_v2)(handle_, gpu.stream()));
  }

  // Signs and mantissas at random: a GPU draws less power on tidy numbers, and so clocks higher than in training.
  [[nodiscard]] Filling random_factors(Word seed) const {
    return type_ == CUDA_R_16BF ? Filling{seed, 0x3E003E00U, 0x81FF81FFU} : Filling{seed, 0x30003000U, 0x8FFF8FFFU};
  }

  void multiply(Buffer result, Buffer left, Buffer right) const {
    // The header overloads it, so its type has to be spelled out.
    using Gemm = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                                    const void*, cudaDataType, int, const void*, cudaDataType, int, const void*, void*,
                                    cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);
    const float one = 1;
    const float zero = 0;
    succeed(reinterpret_cast<Gemm>(library_.symbol("cublasGemmEx"))(
        handle_, CUBLAS_OP_N, CUBLAS_OP_N, burn_size, burn_size, burn_size, &one, left.pointer(), type_, burn_size,
        right.pointer(), type_, burn_size, &zero, result.pointer(), type_, burn_size, CUBLAS_COMPUTE_32F,
        CUBLAS_GEMM_DEFAULT));
  }

 private:
  static SharedLibrary load(const Strings& libraries) {
    std::optional<SharedLibrary> last;
    for (const auto& path : libraries) last.emplace(path);
    if (!last) throw LibraryError("no cuBLAS was found");
    return *last;
  }

  static void succeed(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) throw LibraryError(text("cuBLAS gave status {}", static_cast<int>(status)));
  }

  SharedLibrary library_;
  cudaDataType type_;
  cublasHandle_t handle_ = nullptr;
};

// The rate is that of the second half, when the clocks have settled. Heat can bring out faults, so the last product of
// each batch must equal the very first.
void burn(GpuContext& gpu, const LocalTask& task, LocalResult& result) {
  constexpr std::size_t matrix_bytes = std::size_t{burn_size} * burn_size * sizeof(std::uint16_t);
  constexpr int batch = 20;
  const Cublas cublas(task.cublas, gpu);
  const auto all = gpu.allocate(4 * matrix_bytes);
  const auto [left, right, first, later] = std::array{all.slice(0, matrix_bytes), all.slice(1, matrix_bytes),
                                                      all.slice(2, matrix_bytes), all.slice(3, matrix_bytes)};
  gpu.fill(left, cublas.random_factors(1));
  gpu.fill(right, cublas.random_factors(2));
  cublas.multiply(first, left, right);
  gpu.wait();
  double operations = 0;
  double counted = 0;
  for (double elapsed = 0; elapsed < task.burn_seconds;) {
    const double seconds = gpu.seconds_of([&, to = later, a = left, b = right] {
      for (int i = 0; i < batch; ++i) cublas.multiply(to, a, b);
    });
    gpu.check("check_equal", later, first.start);
    elapsed += seconds;
    if (elapsed < task.burn_seconds / 2) continue;
    operations += 2.0 * batch * burn_size * burn_size * burn_size;
    counted += seconds;
  }
  result.teraflops = operations / counted / 1e12;
  if (const auto wrong = gpu.take_verdict(); !wrong.empty() && result.wrong_arithmetic.empty())
    result.wrong_arithmetic = "one cuBLAS product, repeated under load, had " + wrong;
}

void time_upload(const GpuContext& gpu, std::size_t bytes, LocalResult& result) {
  const auto* pinned = gpu.allocate_pinned(bytes);
  const auto buffer = gpu.allocate(bytes);
  for (int pass = 0; pass < 3; ++pass)
    result.upload_rate =
        std::max(result.upload_rate, gigabytes_per_second(bytes, gpu.seconds_of([&] { gpu.upload(buffer, pinned); })));
}

void test_free_memory(GpuContext& gpu, const LocalTask& task, LocalResult& result) {
  auto left = static_cast<std::size_t>(task.share_of_free_memory * static_cast<double>(gpu.free_bytes()));
  // Taking most of the host's memory could freeze the machine.
  if (gpu.is_integrated()) left = std::min(left, task.memory_bytes);
  const auto size = std::min(memory_block, left / 2 / 16 * 16);
  std::vector<Buffer> blocks;
  try {
    for (; size > 0 && left >= size; left -= size) blocks.push_back(gpu.allocate(size));
  } catch (const CudaFailure& failure) {
    if (!failure.is_busy() || blocks.empty()) throw;
  }
  test_memory(gpu, blocks, result);
  const double copying = gpu.seconds_of([&] {
    for (std::size_t place = 1; place < blocks.size(); ++place) gpu.copy(blocks[place - 1], blocks[place]);
  });
  if (blocks.size() > 1) result.copy_rate = gigabytes_per_second(2 * size * (blocks.size() - 1), copying);
}

// A check that lacks memory or a library is skipped, and the others still run.
void attempt(const char* name, LocalResult& result, const std::function<void()>& check) {
  try {
    check();
  } catch (const LibraryError& error) {
    result.skipped.push_back(text("{}: {}", name, error.what()));
  } catch (const CudaFailure& failure) {
    if (!failure.is_busy()) throw;
    result.skipped.push_back(text("{}: the GPU's memory is in use", name));
  }
}

}  // namespace

void run_quick_checks(GpuContext& gpu, const LocalTask& task, LocalResult& result) {
  if (task.memory_bytes == 0) return;
  attempt("the memory test", result, [&] { test_memory(gpu, {gpu.allocate(task.memory_bytes)}, result); });
  attempt("the matrix product", result, [&] { test_product(gpu, {task.matrix_size}, result); });
}

void run_full_checks(GpuContext& gpu, const LocalTask& task, LocalResult& result) {
  if (task.share_of_free_memory == 0) return;
  attempt("the cuBLAS test", result, [&] { burn(gpu, task, result); });
  attempt("the copy from the host", result, [&] { time_upload(gpu, task.memory_bytes, result); });
  attempt("the test of free memory", result, [&] { test_free_memory(gpu, task, result); });
}

}  // namespace gpulaunch::kernels
