from tacticopt.data.readers import open_dataset


def read_inputs(*arguments):
    return [batch.inputs for batch in open_dataset(*arguments)]
