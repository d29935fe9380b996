"""What `compare.py` says of a ladder, beside llama.cpp's files of the same recipes."""

from typing import Any

import numpy as np

Results = list[dict[str, Any]]


def peers_bytes_at(kl: float, peers: Results) -> float | None:
    """The size at which llama.cpp has that mean KL, between its files on a log scale of KL.

    None beyond them.
    """
    points = sorted((np.log(each["mean"]["kl"]), each["bytes"]) for each in peers)
    size = np.interp(np.log(kl), *zip(*points, strict=True), left=np.nan, right=np.nan)
    return None if np.isnan(size) else float(size)


def peers_seconds(peers: Results) -> float:
    """Each result's time has that of the matrix in it, which all of them share."""
    matrix = peers[0]["matrix_cpu_seconds"]
    return matrix + sum(each["cpu_seconds"] - matrix for each in peers)


def print_ladders(results: Results) -> None:
    peers = {each["target"]: each for each in results if each["run"] == "llama.cpp"}
    for run in dict.fromkeys(each["run"] for each in results if "ladder" in each):
        sizes = sorted((x for x in results if x["run"] == run), key=lambda x: x["bytes"])
        if any(size["target"] not in peers for size in sizes):
            continue
        print(f"\n{run}\n\n| recipe | MB | llama.cpp's MB at that KL | saved |\n|---|---|---|---|")
        for size in sizes:
            if equal := peers_bytes_at(size["mean"]["kl"], list(peers.values())):
                megabytes = f"{size['bytes'] / 1e6:.0f} | {equal / 1e6:.0f}"
                print(f"| {size['target']} | {megabytes} | {1 - size['bytes'] / equal:.1%} |")
        if ours := sizes[0]["ladder"].get("cpu_seconds"):
            theirs = peers_seconds([peers[size["target"]] for size in sizes])
            print(f"\n{ours:.0f} CPU seconds, {ours / theirs:.2f} times llama.cpp's {theirs:.0f}")
