// A stand-in for as much of CANN's host API as it takes to run an operator's tiling function.
// Shape and type inference compile against it but are not run: the case gives the outputs.
#pragma once

#include <vector>

#include "standin/tensors.h"

namespace standin {
struct Attribute {
    const char* name;
    const char* type;
    const void* value;
};
inline std::vector<Attribute>
    attributes;  // as the OpDef declares them, with the case's values over the defaults

inline void set_attribute(const char* name, const char* type, const void* value)
{
    for (Attribute& declared : attributes) {
        if (std::strcmp(declared.name, name)) continue;
        if (std::strcmp(declared.type, type))
            reject("the attribute %s is of type %s, not %s", name, declared.type, type);
        declared.value = value;
        return;
    }
    reject("the host code declares no attribute %s", name);
}
}  // namespace standin

namespace ge {
using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xffffffff;

enum DataType {
    DT_FLOAT = 0,
    DT_FLOAT16,
    DT_INT8,
    DT_INT32,
    DT_UINT8,
    DT_INT16 = 6,
    DT_UINT16,
    DT_UINT32,
    DT_INT64,
    DT_UINT64,
    DT_DOUBLE,
    DT_BOOL,
    DT_STRING,
    DT_COMPLEX64 = 16,
    DT_COMPLEX128,
    DT_QINT8,
    DT_QINT16,
    DT_QINT32,
    DT_QUINT8,
    DT_QUINT16,
    DT_RESOURCE,
    DT_BF16 = 27,
    DT_UNDEFINED,
    DT_INT4,
    DT_UINT1,
    DT_INT2,
    DT_COMPLEX32 = 33,
};
enum Format { STANDIN_FORMATS };  // the build defines this list from the names that a definition may use

inline int GetSizeByDataType(DataType type)
{
    switch (type) {
        case DT_INT8:
        case DT_UINT8:
        case DT_BOOL: return 1;
        case DT_FLOAT16:
        case DT_BF16:
        case DT_INT16:
        case DT_UINT16: return 2;
        case DT_INT64:
        case DT_UINT64:
        case DT_DOUBLE: return 8;
        default: return 4;
    }
}
}  // namespace ge

namespace gert {
struct Shape {
    size_t GetDimNum() const { return dims.size(); }
    int64_t GetDim(size_t axis) const { return dims.at(axis); }
    int64_t operator[](size_t axis) const { return dims.at(axis); }
    void SetDimNum(size_t rank) { dims.resize(rank); }
    void SetDim(size_t axis, int64_t length) { dims.at(axis) = length; }
    int64_t GetShapeSize() const
    {
        int64_t size = 1;
        for (int64_t length : dims) size *= length;
        return size;
    }
    std::vector<int64_t> dims;
};

// CANN has a class for each of a tensor's shape, description and data. One plays all three here.
struct Tensor {
    const Shape& GetStorageShape() const { return shape; }
    const Shape& GetOriginShape() const { return shape; }
    int64_t GetShapeSize() const { return shape.GetShapeSize(); }
    ge::DataType GetDataType() const { return type; }
    ge::Format GetStorageFormat() const { return format; }
    template <typename T>
    const T* GetData() const
    {
        return reinterpret_cast<const T*>(data);
    }

    size_t parameter;  // its place in the definition, which the tensors of a list share
    Shape shape;
    ge::DataType type;
    ge::Format format;
    const uint8_t* data;
};
using StorageShape = Tensor;

struct ContinuousVector {
    size_t GetSize() const { return size; }
    const void* GetData() const { return data; }
    size_t size;
    const void* data;
};

template <typename T>
struct TypedContinuousVector : ContinuousVector {
    const T* GetData() const { return static_cast<const T*>(data); }
};

struct RuntimeAttrs {
    size_t GetAttrNum() const { return standin::attributes.size(); }
    template <typename T>
    const T* GetAttrPointer(size_t index, standin::Call = standin::Call("GetAttrPointer")) const
    {
        if (index >= GetAttrNum()) standin::fail("failed tiling", "the OpDef has no attribute %zu", index);
        const standin::Attribute& attribute = standin::attributes[index];
        if (!attribute.value) standin::reject("attrs lacks %s, which has no default", attribute.name);
        return static_cast<const T*>(attribute.value);
    }
    auto GetInt(size_t index) const { return GetAttrPointer<int64_t>(index); }
    auto GetFloat(size_t index) const { return GetAttrPointer<float>(index); }
    auto GetBool(size_t index) const { return GetAttrPointer<bool>(index); }
    auto GetStr(size_t index) const { return GetAttrPointer<char>(index); }
    auto GetListInt(size_t index) const { return GetAttrPointer<TypedContinuousVector<int64_t>>(index); }
    auto GetListFloat(size_t index) const { return GetAttrPointer<TypedContinuousVector<float>>(index); }
};

struct TilingData {
    void* GetData() { return bytes; }
    size_t GetCapacity() const { return sizeof bytes; }
    void SetDataSize(size_t used) { size = used; }
    alignas(8) uint8_t bytes[8192] = {};
    size_t size = 0;
};

struct TilingContext {
    const Tensor* GetInputTensor(size_t index) const
    {
        return index < inputs.size() ? &inputs[index] : nullptr;
    }
    const Tensor* GetInputShape(size_t index) const { return GetInputTensor(index); }
    const Tensor* GetInputDesc(size_t index) const { return GetInputTensor(index); }
    const Tensor* GetOutputShape(size_t index) const
    {
        return index < outputs.size() ? &outputs[index] : nullptr;
    }
    const Tensor* GetOutputDesc(size_t index) const { return GetOutputShape(index); }
    const Tensor* GetDynamicInputTensor(size_t parameter, size_t index) const
    {
        for (const Tensor& tensor : inputs) {
            if (tensor.parameter == parameter && index-- == 0) return &tensor;
        }
        return nullptr;
    }
    const Tensor* GetDynamicInputShape(size_t parameter, size_t index) const
    {
        return GetDynamicInputTensor(parameter, index);
    }
    const Tensor* GetOptionalInputTensor(size_t parameter) const
    {
        return GetDynamicInputTensor(parameter, 0);
    }
    const Tensor* GetOptionalInputShape(size_t parameter) const
    {
        return GetDynamicInputTensor(parameter, 0);
    }
    const RuntimeAttrs* GetAttrs() const { return &attributes; }
    const void* GetPlatformInfo() const { return this; }

    TilingData* GetRawTilingData() { return &tiling; }
    template <typename T>
    T* GetTilingData()
    {
        standin::require_at_most("the size of the tiling data", sizeof(T), tiling.GetCapacity());
        tiling.SetDataSize(sizeof(T));
        return reinterpret_cast<T*>(tiling.bytes);
    }
    size_t* GetWorkspaceSizes(size_t) { return workspace_sizes; }
    void SetTilingKey(uint64_t key) { standin::launch.tiling_key = key; }
    void SetBlockDim(uint32_t blocks)
    {
        if (blocks < 1 || blocks > 65535) standin::fail("bad parameter", "SetBlockDim(%u)", blocks);
        standin::launch.blocks = blocks;
    }

    std::vector<Tensor> inputs, outputs;
    RuntimeAttrs attributes;
    TilingData tiling;
    size_t workspace_sizes[16] = {};
};

struct InferShapeContext {
    const Shape* GetInputShape(size_t) const { return nullptr; }
    Shape* GetOutputShape(size_t) { return nullptr; }
    const RuntimeAttrs* GetAttrs() const { return nullptr; }
};

struct InferDataTypeContext {
    ge::DataType GetInputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetRequiredInputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetDynamicInputDataType(size_t, size_t) const { return ge::DT_UNDEFINED; }
    ge::graphStatus SetOutputDataType(size_t, ge::DataType) { return ge::GRAPH_SUCCESS; }
};
}  // namespace gert

namespace standin {
template <typename T>
const gert::ContinuousVector* list_of(std::initializer_list<T> values)
{
    return new gert::ContinuousVector{
        values.size(), std::memcpy(new T[values.size()], values.begin(), values.size() * sizeof(T))};
}

inline ge::graphStatus (*tiling_function)(gert::TilingContext*) = nullptr;

inline void run_tiling(gert::TilingContext& context)
{
    if (!tiling_function)
        fail("failed tiling", "the host code has no OP_ADD of a class that calls SetTiling");
    if (tiling_function(&context) != ge::GRAPH_SUCCESS)
        fail("failed tiling", "it did not return GRAPH_SUCCESS");
}
}  // namespace standin

namespace optiling {
// Found only when the host code does not register a class of its own.
namespace unregistered {
struct RegisteredTiling;
}
using namespace unregistered;
}  // namespace optiling

namespace ops {
enum Option { IGNORE, OPTIONAL, REQUIRED, DYNAMIC };

struct OpParamDef {
    OpParamDef& ParamType(Option) { return *this; }
    OpParamDef& ValueDepend(Option) { return *this; }
    OpParamDef& AutoContiguous() { return *this; }
    OpParamDef& DataType(std::initializer_list<ge::DataType>) { return *this; }
    OpParamDef& Format(std::initializer_list<ge::Format>) { return *this; }
    OpParamDef& UnknownShapeFormat(std::initializer_list<ge::Format>) { return *this; }
};

struct OpAttrDef {
    OpAttrDef& AttrType(Option) { return *this; }
    void Int() { declare("int", nullptr); }
    void Float() { declare("float", nullptr); }
    void Bool() { declare("bool", nullptr); }
    void String(const char* text = nullptr) { declare("string", text); }
    void ListInt() { declare("list_int", nullptr); }
    void ListFloat() { declare("list_float", nullptr); }
    void ListBool() { declare("list_bool", nullptr); }
    void Int(int64_t value) { declare("int", new int64_t(value)); }
    void Float(float value) { declare("float", new float(value)); }
    void Bool(bool value) { declare("bool", new bool(value)); }
    void ListInt(std::initializer_list<int64_t> values) { declare("list_int", standin::list_of(values)); }
    void ListFloat(std::initializer_list<float> values) { declare("list_float", standin::list_of(values)); }
    void ListBool(std::initializer_list<bool> values) { declare("list_bool", standin::list_of(values)); }
    void ListString(std::initializer_list<const char*> = {}) { declare("list_string", nullptr); }
    void ListListInt(std::initializer_list<std::initializer_list<int64_t>> = {})
    {
        declare("list_list_int", nullptr);
    }

    void declare(const char* type, const void* value) { standin::attributes.push_back({name, type, value}); }
    const char* name;
};

struct OpAICoreDef {
    OpAICoreDef& SetTiling(ge::graphStatus (*function)(gert::TilingContext*))
    {
        standin::tiling_function = function;
        return *this;
    }
    OpAICoreDef& AddConfig(const char*) { return *this; }
};

struct OpDef {
    explicit OpDef(const char*) {}
    OpParamDef Input(const char*) { return {}; }
    OpParamDef Output(const char*) { return {}; }
    OpAttrDef Attr(const char* name) { return {name}; }
    OpAICoreDef AICore() { return {}; }
    OpDef& SetInferShape(ge::graphStatus (*)(gert::InferShapeContext*)) { return *this; }
    OpDef& SetInferDataType(ge::graphStatus (*)(gert::InferDataTypeContext*)) { return *this; }
};
}  // namespace ops

#define OP_ADD(Op, ...) static Op registered_##Op(#Op)
