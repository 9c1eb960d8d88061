from tacticopt.core.records.build_input import BuildInput
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.request.resolve import Options, resolve
from tacticopt.rewrites.applying import describe_model
from tests.cases import SHAPES


def source_of(path, builder, scratch, dims=(), shapes=None, **options):
    """What a search would build this case from."""
    model = describe_model(path)
    shapes = shapes or ShapeOptions(SHAPES.get(path.stem), dims=dims)
    return BuildInput(
        path, model, resolve(Options(shapes, **options), model, builder).request, (), scratch
    )
