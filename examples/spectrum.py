"""Measure the curvature of a pretrained language model on a text file.

    pip install transformers boltons matplotlib
    python examples/spectrum.py book.txt --parameters h.5.

The script prints the Hessian's top eigenvalues and its trace, and plots its spectrum. It holds
about 35 vectors of the measured parameters' size, so a whole DistilGPT-2 needs roughly 12 GB.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from finetune_files import InputError, read_text
from finetune_lm import at_least, from_pretrained
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgdhess_fused import Hessian


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the UTF-8 text file to take the loss on")
    for name, default, kind, meaning in [
        ("--model", "distilbert/distilgpt2", str, "name or folder of a causal language model"),
        ("--parameters", "", str, "measure only the parameters whose names contain this text"),
        ("--sequences", 4, at_least(1, int), "sequences to take from the start of the text"),
        ("--context", 32, at_least(2, int), "tokens in each sequence"),
        ("--batch-size", 4, at_least(1, int), "sequences in each batch"),
        ("--top", 3, at_least(1, int), "number of eigenvalues to print"),
        (
            "--products",
            24,
            at_least(2, int),
            "products to spend on the trace, and again on the spectrum",
        ),
        ("--plot", Path("spectrum.png"), Path, "file for the plot"),
    ]:
        parser.add_argument(name, default=default, type=kind, help=f"{meaning} ({default})")
    args = parser.parse_args(argv)
    if not args.plot.parent.is_dir():
        parser.error(f"the folder {args.plot.parent} for --plot does not exist")
    return args


def build_hessian(args: argparse.Namespace) -> Hessian:
    text, needed = read_text(args.text), args.sequences * args.context
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = from_pretrained(AutoTokenizer, args.model)
    model = from_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32).to(device)
    if args.context > (limit := getattr(model.config, "max_position_embeddings", args.context)):
        raise InputError(f"{args.model} reads at most {limit} tokens. Lower --context.")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:needed]
    if len(tokens) < needed:
        raise InputError(
            f"{args.text} has {len(tokens)} tokens, but {needed} are needed. Add text, or lower "
            "--sequences or --context."
        )
    for name, param in model.named_parameters():
        param.requires_grad_(args.parameters in name)
    if not (params := [param for param in model.parameters() if param.requires_grad]):
        raise InputError(f"No parameter of {args.model} has {args.parameters!r} in its name.")

    def loss_fn(batch: Tensor) -> Tensor:
        batch = batch.to(device)
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    loader = DataLoader(torch.tensor(tokens).view(-1, args.context), args.batch_size)
    return Hessian(loss_fn, params, loader)


def plot(nodes: Tensor, weights: Tensor, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.stem(nodes.cpu(), weights.cpu(), basefmt=" ")
    axes.set(xlabel="Eigenvalue", ylabel="Share of the eigenvalues", yscale="log")
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        hessian = build_hessian(args)
    except InputError as error:
        raise SystemExit(str(error)) from None
    print(f"The Hessian has {hessian.shape[0]:,} rows.")
    values = hessian.eigenpairs(args.top)[0]
    print("Top eigenvalues:", ", ".join(f"{value:.4g}" for value in values))
    trace, error = hessian.trace(args.products)
    print(f"Trace: {trace:.4g} ± {error:.2g}")
    plot(*hessian.density(args.products, samples=1), args.plot)
    print(f"The spectrum is plotted in {args.plot}.")


if __name__ == "__main__":
    main()
