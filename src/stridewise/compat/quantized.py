"""The operators that PT2E quantisation puts in a model. torch defines them when a private module is imported."""

import torch
import torch.ao.quantization.fx._decomposed

operators = torch.ops.quantized_decomposed
