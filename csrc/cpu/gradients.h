// The jobs that read a sweep's factors. For one sample, a weight's gradient is the outer product of the
// layer's signal g and its input a, so its norm is |g| |a| and its bias's is |g|.
#pragma once
#include "cpu/losses.h"

namespace lipkern::LIPKERN_ISA {

template <class T>
void compute(const OutputsJob& job, const Context& context) {
  const PackedChain<T> net(job.chain, job.chain.depth, context);
  const int64_t width = net.outputs();
  const auto save = [&](const Sweep<T>& tile, const Vec<T>* outputs) {
    T* rows = static_cast<T*>(job.outputs) + (tile.run * job.samples + tile.first) * width;
    store_panel(rows, width, outputs, tile.count, width);
  };
  for_each_sweep(
      net, job.samples, fine_split(net, job.samples, 1, context), 0, context,
      [&](const Sweep<T>& sweep, int64_t) { sweep.each(save, sweep.forward(job.x, true, kNoVisit)); });
}

// Leaves in spare column 2 l the norms of weight l, in the next its bias's, and after all those the losses.
// Calls on_input(l, input) on the way up and on_signal(l, signal) on the way down.
template <class T, class OnInput, class OnSignal>
void sweep_norms(const Sweep<T>& sweep, const Chain& chain, const Rows& x, const Objective& objective,
                 OnInput on_input, OnSignal on_signal) {
  using V = Vec<T>;
  const int64_t last = chain.depth - 1;
  const auto norms = [&](int64_t l) { return sweep.spare + 2 * l * kVectors; };
  V* seed = sweep.forward(x, true, [&](int64_t l, const V* inputs) {
    sweep.each(
        [&](const auto&, const V* input, V* weight) { row_lengths<T>(input, chain.layers[l].in, weight); },
        inputs, norms(l));
    on_input(l, inputs);
  });
  sweep.each([&](const Sweep<T>& tile, V* f, V* losses) { seed_backward(tile, chain, objective, f, losses); },
             seed, norms(chain.depth));
  const auto measure = [&](int64_t l, const V* signals) {
    const auto of_tile = [&](const auto&, const V* signal, V* weight) {
      V* bias = weight + kVectors;
      row_lengths<T>(signal, chain.layers[l].out, bias);
      for (int v = 0; v < kVectors; ++v) weight[v] *= bias[v];
    };
    sweep.each(of_tile, signals, norms(l));
    on_signal(l, signals);
  };
  measure(last, seed);
  sweep.backward(seed, last, 0, chain.layers[last].out, 0, measure);
}

template <class T>
void compute(const NormsJob& job, const Context& context) {
  const PackedChain<T> net(job.chain, 1, context);
  const int64_t blocks = 2 * job.chain.depth;
  const auto save = [&](const Sweep<T>& tile) {
    T* norms = static_cast<T*>(job.norms) + tile.run * (blocks + 1) * job.samples + tile.first;
    for (int64_t b = 0; b < blocks; ++b) {
      store_column(norms + b * job.samples, tile.spare + b * kVectors, tile.count);
      if (!job.counted[b]) fill(tile.spare + b * kVectors, kVectors, Vec<T>{});
    }
    Vec<T> total[kVectors];
    row_lengths<T>(tile.spare, blocks, total);
    store_column(norms + blocks * job.samples, total, tile.count);
    T* losses = static_cast<T*>(job.losses) + tile.run * job.samples + tile.first;
    store_column(losses, tile.spare + blocks * kVectors, tile.count);
  };
  for_each_sweep(net, job.samples, fine_split(net, job.samples, 2, context), blocks + 1, context,
                 [&](const Sweep<T>& sweep, int64_t) {
                   sweep_norms(sweep, job.chain, job.x, job.objective, kNoVisit, kNoVisit);
                   sweep.each(save);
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
  const Split split = fine_split(net, job.samples, 1 + outputs, context);
  for_each_sweep(net, job.samples, split, 0, context, [&](const Sweep<T>& sweep, int64_t) {
    const auto save = [&](void* matrix, int64_t stride, int64_t column, const Vec<T>* panels, int64_t width) {
      const auto of_tile = [&](const Sweep<T>& tile, const Vec<T>* panel) {
        store_panel(static_cast<T*>(matrix) + tile.first * stride + column, stride, panel, tile.count, width);
      };
      sweep.each(of_tile, panels);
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
