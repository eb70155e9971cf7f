"""Checks that two safetensors files hold the same activations: `compare_samples.py COMMITTED REMADE`."""

import sys

from safetensors.torch import load_file

# Processors round the model's bf16 layers differently. Running it in f32 moves the tensors by up to 1.7%, and taking
# the layer before by 140%.
ROUNDING = 0.05


def main(committed_path: str, remade_path: str) -> None:
    committed, remade = load_file(committed_path), load_file(remade_path)
    forms = [{name: (tensor.dtype, tensor.shape) for name, tensor in file.items()} for file in (committed, remade)]
    if forms[0] != forms[1]:
        sys.exit(f"the sample holds {forms[0]}, but its script makes {forms[1]}")
    for name, tensor in committed.items():
        difference = float((remade[name].double() - tensor.double()).norm() / tensor.double().norm())
        print(f"{name} differs by {difference:.2%}")
        if not difference <= ROUNDING:
            sys.exit(f"that is more than rounding explains ({ROUNDING:.0%}); run samples/make_sample.py again")


if __name__ == "__main__":
    main(*sys.argv[1:])
