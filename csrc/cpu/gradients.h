// The jobs that read a sweep's factors. For one sample, a weight's gradient is the outer product of the
// layer's signal g and its input a, so its norm is |g| |a| and its bias's is |g|.
#pragma once
#include "cpu/losses.h"

namespace lipkern::LIPKERN_ISA {

template <class T>
void compute(const OutputsJob& job, const Context& context) {
  const PackedChain<T> net(job.chain, job.chain.depth, context);
  const int64_t width = net.outputs();
  for_each_tile(net, job.samples, fine_split(net, job.samples, 1), 0, context,
                [&](const Sweep<T>& sweep, int64_t) {
                  T* rows = static_cast<T*>(job.outputs) + (sweep.run * job.samples + sweep.first) * width;
                  store_panel(rows, width, sweep.forward(job.x, true, kNoVisit), sweep.count, width);
                });
}

// Sweeps one tile, leaving in column 2 l of `norms` the norms of weight l, and in the next its bias's.
// Calls on_input(l, input) on the way up and on_signal(l, signal) on the way down.
template <class T, class OnInput, class OnSignal>
void sweep_norms(const Sweep<T>& sweep, const Chain& chain, const Rows& x, const Objective& objective,
                 Vec<T>* norms, Vec<T>* losses, OnInput on_input, OnSignal on_signal) {
  const int64_t last = chain.depth - 1;
  Vec<T>* seed = sweep.forward(x, true, [&](int64_t l, const Vec<T>* input) {
    row_lengths<T>(input, chain.layers[l].in, norms + 2 * l * kVectors);
    on_input(l, input);
  });
  seed_backward(sweep, chain, objective, seed, losses);
  const auto measure = [&](int64_t l, const Vec<T>* signal) {
    Vec<T>*weight = norms + 2 * l * kVectors, *bias = weight + kVectors;
    row_lengths<T>(signal, chain.layers[l].out, bias);
    for (int v = 0; v < kVectors; ++v) weight[v] *= bias[v];
    on_signal(l, signal);
  };
  measure(last, seed);
  sweep.backward(seed, last, 0, chain.layers[last].out, 0, measure);
}

template <class T>
void compute(const NormsJob& job, const Context& context) {
  const PackedChain<T> net(job.chain, 1, context);
  const int64_t blocks = 2 * job.chain.depth;
  for_each_tile(
      net, job.samples, fine_split(net, job.samples, 2), blocks, context,
      [&](const Sweep<T>& sweep, int64_t) {
        Vec<T> losses[kVectors], total[kVectors];
        sweep_norms(sweep, job.chain, job.x, job.objective, sweep.spare, losses, kNoVisit, kNoVisit);
        T* norms = static_cast<T*>(job.norms) + sweep.run * (blocks + 1) * job.samples + sweep.first;
        for (int64_t b = 0; b < blocks; ++b) {
          store_column(norms + b * job.samples, sweep.spare + b * kVectors, sweep.count);
          if (!job.counted[b]) fill(sweep.spare + b * kVectors, kVectors, Vec<T>{});
        }
        row_lengths<T>(sweep.spare, blocks, total);
        store_column(norms + blocks * job.samples, total, sweep.count);
        store_column(static_cast<T*>(job.losses) + sweep.run * job.samples + sweep.first, losses,
                     sweep.count);
      });
}

template <class T>
void compute(const FactorsJob& job, const Context& context) {
  const PackedChain<T> net(job.chain, 1, context);
  const int64_t outputs = net.outputs(), last = job.chain.depth - 1;
  for (int64_t l = 0; l < last; ++l) {
    const int64_t bytes = job.samples * job.chain.layers[l].out * sizeof(T);
    prefer_huge_pages(job.inputs[l + 1], bytes);
    prefer_huge_pages(job.signals[l], bytes * outputs);
  }
  const Split split = fine_split(net, job.samples, 1 + outputs);
  for_each_tile(net, job.samples, split, 0, context, [&](const Sweep<T>& sweep, int64_t) {
    const auto save = [&](void* matrix, int64_t stride, int64_t column, const Vec<T>* panel, int64_t width) {
      store_panel(static_cast<T*>(matrix) + sweep.first * stride + column, stride, panel, sweep.count, width);
    };
    sweep.forward(job.x, false, [&](int64_t l, const Vec<T>* input) {
      if (l > 0) save(job.inputs[l], job.chain.layers[l].in, 0, input, job.chain.layers[l].in);
    });
    save(job.signals[last], outputs, 0, sweep.slope(last), outputs);
    for (int64_t o = 0; o < outputs; ++o)
      sweep.backward_from(last, o, 0, [&](int64_t l, const Vec<T>* signal) {
        const int64_t width = job.chain.layers[l].out;
        save(job.signals[l], outputs * width, o * width, signal, width);
      });
  });
}

}  // namespace lipkern::LIPKERN_ISA
