"""A classifier's labels: those that a new head takes from the data, and what a row's label means to a model."""

import warnings
from collections.abc import Mapping
from typing import Any

from refzoo.loaders.plain_numbers import plain_tree
from refzoo.models import ClassifierConfig
from refzoo.ops.errors import blame, require

from .data_files import Rows, some_of, what_it_has
from .labels import Choices, as_number, distinct_keys, label_names, yes_or_no


def row_label(row: Mapping[str, Any]) -> object:
    label = plain_tree(row.get("label"))
    is_missing = label is None or label != label or not str(label).strip()  # pandas leaves NaN in an empty cell.
    require(not is_missing, f"there is no label; {what_it_has(row)}")
    require(not isinstance(label, list | tuple), "the label is a list; refzoo does not train multi-label classifiers")
    return label


def labels_in(rows: Rows) -> list[str]:
    """Numbers are in numerical order, a no stands before a yes, and other names are in alphabetical order.

    Those that a `ClassLabel` declares keep its order, so that its numbers are the classifier's indices.
    """
    if len(rows.classes) > 1:
        return list(rows.classes)
    names = label_names(rows.parse(lambda row, place: [row_label(row)], names_unused=False))
    numbers = {name: number for name in set(names) if (number := as_number(name)) is not None}
    with blame(rows.name):
        if all(yes_or_no(name) is not None for name in set(names)):
            labels = distinct_keys(names, yes_or_no)
        elif numbers.keys() == set(names):
            has_fractions = not all(number.is_integer() for number in numbers.values())
            are_measurements = has_fractions and len(numbers) > len(names) / 2
            require(not are_measurements, "the labels are fractions that mostly differ; refzoo trains no regression")
            labels = sorted(distinct_keys(names), key=numbers.__getitem__)
        else:
            labels = distinct_keys(names)
            if numbers:  # A spreadsheet's n/a, or an index among names, would become a label.
                cause = "the labels mix numbers and names, and each is learnt"
                warnings.warn(f"{rows.name}: {cause}: {some_of(labels)}", stacklevel=2)
        found = some_of(labels)
        require(len(labels) > 1, f"a new classifier needs at least two labels, and the rows have only {found}")
    return labels


def choices_of(config: ClassifierConfig) -> Choices:
    """A model with one label answers whether that label holds."""
    labels = config.labels
    refusal = "which refzoo runs but does not train or measure"
    require(config.activation != "none", f"this is a regression model, {refusal}")
    if len(labels) == 1:
        return Choices(("false", "true"), "the answers of a classifier with one label", are_yes_and_no=True)
    require(config.activation == "softmax", f"this is a multi-label classifier, {refusal}")
    require(len(set(labels)) == len(labels), "two of the classifier's labels have the same name")
    return Choices(
        labels,
        "the classifier's labels",
        are_yes_and_no=len(labels) == 2 and {yes_or_no(label) for label in labels} == {False, True},
        takes_indices=all(as_number(label) is None for label in labels),
    )
