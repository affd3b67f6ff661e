"""The field numbers of the messages in onnx.proto, under the names that it gives them."""


class ModelProto:
    IR_VERSION, PRODUCER_NAME, PRODUCER_VERSION, GRAPH, OPSET_IMPORT = 1, 2, 3, 7, 8
    METADATA_PROPS, FUNCTIONS = 14, 25


class OperatorSetIdProto:
    DOMAIN, VERSION = 1, 2


class GraphProto:
    NODE, INITIALIZER, INPUT, OUTPUT, VALUE_INFO, SPARSE_INITIALIZER = 1, 5, 11, 12, 13, 15


class FunctionProto:
    NAME, INPUT, OUTPUT, NODE, DOMAIN, ATTRIBUTE_PROTO, OVERLOAD = 1, 4, 5, 7, 10, 11, 13


class NodeProto:
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN, OVERLOAD, METADATA_PROPS = 1, 2, 3, 4, 5, 7, 8, 9


class AttributeProto:
    NAME, F, I, S, T, G, FLOATS, INTS, STRINGS, GRAPHS = 1, 2, 3, 4, 5, 6, 7, 8, 9, 11  # noqa: E741
    TYPE, REF_ATTR_NAME, SPARSE_TENSOR = 20, 21, 22


class AttributeType:
    FLOAT, INT = 1, 2


class ValueInfoProto:
    NAME, TYPE = 1, 2


class TypeProto:
    TENSOR_TYPE, SEQUENCE_TYPE, MAP_TYPE, OPTIONAL_TYPE = 1, 4, 5, 9
    ELEM_TYPE, SHAPE = 1, 2  # in the message that one of those holds


class TensorShapeProto:
    DIM = 1
    DIM_VALUE, DIM_PARAM = 1, 2  # in each `dim`


class TensorProto:
    DIMS, DATA_TYPE, FLOAT_DATA, INT32_DATA, INT64_DATA, NAME, RAW_DATA = 1, 2, 4, 5, 7, 8, 9
    DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 10, 11, 13, 14


class SparseTensorProto:
    VALUES, DIMS = 1, 3
