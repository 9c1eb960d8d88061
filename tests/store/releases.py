"""What the tests of earlier releases' stores share."""

from tacticopt.core.records.request import Target

TARGET = Target("cpu", "1.32.0", "Example CPU", 2, "Linux", "x86_64")
# These undocumented fields of a model are read into its `rewrites`.
MOVED = {
    "has_aliases": "drop_aliases",
    "has_stem": "fold_stem",
    "has_projections": "merge_projections",
}


def leaves(data, path=()):
    if isinstance(data, dict | list):
        items = data.items() if isinstance(data, dict) else enumerate(data)
        return {leaf for key, item in items for leaf in leaves(item, (*path, key))}
    return {(path, data)}
