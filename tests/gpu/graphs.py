import torch


def captured(call):
    """No warm-up comes first: loading a kernel during capture has to work too."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph
