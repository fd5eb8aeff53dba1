"""How good a cut is."""

from typing import Any

from bronx_gnn import console
from bronx_gnn.graph.split import SPLITS, TRAIN
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.tasks.base import format_of

_PARTS_SHOWN = 16


def summarise(manifest: Manifest) -> dict[str, Any]:
    """Gather the facts that `bronx inspect --json` prints.

    A balance is the largest part over the mean, so 1 is even. A halo share is relative to the nodes.
    """
    schema = manifest.graph_schema
    parts = [
        {
            "part": number,
            "nodes": part.nodes.rows,
            "edges": part.edges.rows,
            "train_nodes": part.train_nodes,
            "cut_edges": part.cut_edges,
            "neighbours": part.neighbours,
            "halo_candidates": part.halo_nodes.rows,
        }
        for number, part in enumerate(manifest.parts)
    ]
    ends = {"name", "source_kind", "destination_kind", "is_reversed"}
    relations = zip(schema.relations, manifest.relation_sizes or [manifest.num_edges], strict=True)
    seen = {name: manifest.size_of(manifest.section(at))[1] for at, name in enumerate(SPLITS[: manifest.sections - 1])}

    def total(key: str) -> int:
        return sum(part[key] for part in parts)

    def balance(key: str) -> float:
        sizes = [parts[part][key] for part in manifest.section(TRAIN)]
        return max(sizes) * len(sizes) / sum(sizes) if any(sizes) else 1.0

    return {
        "name": manifest.name,
        "fingerprint": manifest.fingerprint,
        "format_version": manifest.version,
        "method": manifest.made_with.get("method"),
        "nodes": manifest.num_nodes,
        "edges": manifest.num_edges,
        "features": schema.features.width if schema.features else 0,
        "classes": len(schema.labels.classes),
        "splits": manifest.splits,
        "bytes": sum(file.bytes for part in manifest.parts for file in part.files),
        "edge_cut": total("cut_edges") / max(manifest.num_edges, 1),
        "node_balance": balance("nodes"),
        "edge_balance": balance("edges"),
        "train_balance": balance("train_nodes"),
        "halo_share": total("neighbours") / max(manifest.num_nodes, 1),
        "candidate_share": total("halo_candidates") / max(manifest.num_nodes, 1),
        "kinds": dict(zip(schema.kind_names, manifest.kind_sizes or [manifest.num_nodes], strict=True)),
        "relations": [relation.model_dump(include=ends) | {"edges": edges} for relation, edges in relations],
        "attributes": [attribute.name for attribute in schema.attributes],
        "edges_seen_by": seen,
        "parts": parts,
    }


def _describe_graph(manifest: Manifest, report: dict[str, Any]) -> list[str]:
    schema = manifest.graph_schema
    splits = ", ".join(f"{count:,} {name}" for name, count in manifest.splits.items())
    if schema.links is not None:  # Its nodes stand for pairs, and have no edges between them.
        return [f"pairs    {splits}, counting the random ones, with {schema.features} for each"]
    return [
        f"graph    {manifest.name}: {manifest.num_nodes:,} nodes, {manifest.num_edges:,} directed edges, "
        f"{schema.features or 'no features'}, {format_of(schema).describe(schema.labels)}",
        *_describe_types(report),
        f"split    {splits}",
    ]


def _describe_types(report: dict[str, Any]) -> list[str]:
    kinds = [f"{name} {nodes:,}" for name, nodes in report["kinds"].items() if nodes]
    relations = [
        f"{each['name']} ({each['source_kind']} → {each['destination_kind']}) {each['edges']:,}"
        for each in report["relations"]
        if each["edges"] and not each["is_reversed"]
    ]
    seen = report["edges_seen_by"]
    if any(seen.values()):  # Its nodes are versions, so their counts by kind would puzzle.
        return [f"time     training examples reach {seen['train']:,} edges, and validation examples {seen['val']:,}"]
    lines = {
        "kinds": f"kinds    {console.listing(kinds, 20)}",
        "relations": f"edges    {console.listing(relations, 20)}",
    }
    return [line for name, line in lines.items() if len(report[name]) > 1]


def describe(manifest: Manifest, *, each_part: bool) -> str:
    schema = manifest.graph_schema
    report = summarise(manifest)
    parts = report["parts"]
    empty = sum(part["nodes"] == 0 for part in parts)
    count = len(parts) // manifest.sections
    shape = console.count(count, "part") + " for each split" * (manifest.sections > 1)
    lines = [
        *_describe_graph(manifest, report),
        f"shards   {shape}{f' ({empty} empty)' if empty else ''}, "
        f"{console.size(report['bytes'])}, fingerprint {manifest.fingerprint}",
    ]
    if count > 1 and schema.links is None:
        lines += [
            f"cut      {report['edge_cut']:.1%} of edges, by {report['method']}",
            f"balance  largest part over the mean: nodes {report['node_balance']:.2f}, "
            f"edges {report['edge_balance']:.2f}, training nodes {report['train_balance']:.2f}",
            f"halo     for each node, {report['halo_share']:.2f} outside neighbours "
            f"and {report['candidate_share']:.2f} stored candidates",
        ]
    if each_part:
        widths = {key: max(len(key), *(len(f"{part[key]:,}") for part in parts)) for key in parts[0]}
        lines += ["", "  ".join(key.rjust(width) for key, width in widths.items())]
        lines += ["  ".join(f"{part[key]:{width},}" for key, width in widths.items()) for part in parts[:_PARTS_SHOWN]]
        if len(parts) > _PARTS_SHOWN:
            lines.append(f"and {len(parts) - _PARTS_SHOWN} more: `bronx inspect --json` lists all.")
    return "\n".join(lines)
