// Five kernels and a graph through the statically linked runtime, then a reset and one more.
#include <cstdio>

__global__ void add(int* total, int amount) { *total += amount; }

int main() {
  int* total = nullptr;
  cudaMalloc(&total, sizeof(int));
  cudaMemset(total, 0, sizeof(int));
  for (int i = 0; i < 5; ++i) add<<<1, 1>>>(total, 1);

  int amount = 10;
  void* arguments[] = {&total, &amount};
  const cudaKernelNodeParams kernel{reinterpret_cast<void*>(add), 1, 1, 0, arguments};
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExec_t exec;
  cudaGraphCreate(&graph, 0);
  cudaGraphAddKernelNode(&node, graph, nullptr, 0, &kernel);
  cudaGraphInstantiate(&exec, graph);
  cudaGraphLaunch(exec, 0);
  amount = 100;
  cudaGraphExecKernelNodeSetParams(exec, node, &kernel);
  cudaGraphLaunch(exec, 0);
  amount = 1000;
  cudaGraphKernelNodeSetParams(node, &kernel);
  cudaGraphExecUpdateResultInfo report;
  cudaGraphExecUpdate(exec, graph, &report);
  cudaGraphLaunch(exec, 0);

  int result = 0;
  cudaMemcpy(&result, total, sizeof(int), cudaMemcpyDeviceToHost);
  cudaDeviceReset();
  cudaMalloc(&total, sizeof(int));
  add<<<1, 1>>>(total, 1);
  std::printf("[%d, %d]\n", result, cudaDeviceSynchronize());
}
