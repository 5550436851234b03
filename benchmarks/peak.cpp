// Prints the float32 operations per second of independent FMA chains that never leave the registers.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;
constexpr long kSteps = 10'000'000;
typedef float Vector __attribute__((vector_size(4 * kLanes)));

void spin() {
  volatile float unknown = 0.5f;
  const Vector factor = unknown - Vector{}, term = unknown - Vector{};
  Vector sums[kChains];
#pragma GCC unroll 16
  for (Vector& sum : sums) sum = unknown - Vector{};
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
    for (Vector& sum : sums) sum = sum * factor + term;
  }
#pragma GCC unroll 16
  for (const Vector& sum : sums) unknown = sum[0];
}

int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  double best = 0;
  for (int round = 0; round < 60; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(spin);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2. * kLanes * kChains * kSteps * count / elapsed.count());
  }
  std::printf("%g\n", best);
}
