import torch

from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.layer_inputs import LayerInputs, Output


def test_each_batch_keeps_a_layers_further_output_until_its_last_reader():
    batches = dict.fromkeys(range(2), torch.zeros(1, 1))
    inputs = LayerInputs(batches, MemoryBudget(float("inf"), None, torch.device("cpu")))
    hidden = torch.zeros(1, 1, 1)
    for number in batches:
        inputs.add(number, hidden, [((), {}), ((Output(0, 1),), {}), ((Output(0, 1),), {})])
        inputs.advance(0, number, (hidden, f"of batch {number}"))
        inputs.advance(1, number, hidden)
    assert [inputs.call(2, number)[0] for number in batches] == [("of batch 0",), ("of batch 1",)]
