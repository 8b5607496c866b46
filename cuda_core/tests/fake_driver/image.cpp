// Reads kernels' names, parameters and limits from real compiler output. Like the driver, it trusts the headers.
#include <elf.h>

#include "fake.h"

namespace fake {
namespace {

template <class T>
T read(const char* at) {
    T value;
    memcpy(&value, at, sizeof value);
    return value;
}

int device_architecture() {
    return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0) +
           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0);
}

bool runs_cubin(int architecture) {
    return architecture / 10 == device_architecture() / 10 && architecture <= device_architecture();
}

KernelImage plain_kernel(int virtual_architecture, int architecture) {
    return {{},
            {{CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
             {CU_FUNC_ATTRIBUTE_NUM_REGS, 16},
             {CU_FUNC_ATTRIBUTE_PTX_VERSION, virtual_architecture},
             {CU_FUNC_ATTRIBUTE_BINARY_VERSION, architecture},
             {CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, -1}}};
}

// ---- Cubins

// The records of .nv.info sections that matter here.
enum Record {
    max_threads = 0x05,
    frame_size = 0x11,
    parameter = 0x17,
    registers = 0x2f,
    cluster_shape = 0x3d,
    explicit_cluster = 0x3e,
    large_parameter = 0x45,
};

// A record is a format byte, a kind byte and 16 bits, which in format 4 are the size of a payload.
void for_each_record(const char* at, size_t size, const std::function<void(int, const char*)>& visit) {
    for (const char* end = at + size; at < end; at += 4 + (at[0] == 4 ? read<uint16_t>(at + 2) : 0)) {
        visit((unsigned char)at[1], at + 4);
    }
}

void apply_record(KernelImage& kernel, int kind, const char* payload) {
    auto word = [&](int index) { return read<uint32_t>(payload + 4 * index); };
    if (kind == parameter || kind == large_parameter) {
        size_t ordinal = word(1) & 0xffff;
        kernel.parameters.resize(std::max(kernel.parameters.size(), ordinal + 1));
        kernel.parameters[ordinal] = {word(1) >> 16, kind == parameter ? word(2) >> 18 : word(2) & 0xffff};
    } else if (kind == max_threads) {
        kernel.attributes[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = word(0) * word(1) * word(2);
    } else if (kind == cluster_shape) {
        for (int axis : {0, 1, 2}) kernel.attributes[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis] = word(axis);
    } else if (kind == explicit_cluster) {
        kernel.attributes[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET] = 1;
    }
}

Image parse_cubin(const char* file) {
    auto header = read<Elf64_Ehdr>(file);
    require(header.e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
    int architecture = (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
    require(runs_cubin(architecture), CUDA_ERROR_NO_BINARY_FOR_GPU);

    auto section = [&](size_t index) { return read<Elf64_Shdr>(file + header.e_shoff + index * header.e_shentsize); };
    auto text = [&](size_t table, size_t offset) { return std::string(file + section(table).sh_offset + offset); };
    std::map<std::string, Elf64_Shdr> sections;
    for (size_t i = 0; i < header.e_shnum; i++) sections[text(header.e_shstrndx, section(i).sh_name)] = section(i);
    auto records = [&](const std::string& name, const std::function<void(int, const char*)>& visit) {
        for_each_record(file + sections[name].sh_offset, sections[name].sh_size, visit);
    };

    Image image;
    Elf64_Shdr symbols = sections[".symtab"];
    for (uint32_t index = 0; index < symbols.sh_size / sizeof(Elf64_Sym); index++) {
        auto symbol = read<Elf64_Sym>(file + symbols.sh_offset + index * sizeof(Elf64_Sym));
        if (symbol.st_shndx == SHN_UNDEF || symbol.st_shndx >= header.e_shnum) continue;
        std::string name = text(symbols.sh_link, symbol.st_name);
        Elf64_Shdr home = section(symbol.st_shndx);
        std::string home_name = text(header.e_shstrndx, home.sh_name);
        constexpr int entry_point = 0x10;
        if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_other & entry_point) {
            KernelImage& kernel = image.kernels[name] = plain_kernel(architecture, architecture);
            records(".nv.info." + name, [&](int kind, const char* payload) { apply_record(kernel, kind, payload); });
            records(".nv.info", [&](int kind, const char* payload) {
                if ((kind != registers && kind != frame_size) || read<uint32_t>(payload) != index) return;
                int which = kind == registers ? CU_FUNC_ATTRIBUTE_NUM_REGS : CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
                kernel.attributes[which] = read<uint32_t>(payload + 4);
            });
            // From sm_90 on, the section includes the kilobyte that the system reserves.
            int shared = sections[".nv.shared." + name].sh_size - (architecture >= 90 ? 1024 : 0);
            kernel.attributes[CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES] = std::max(shared, 0);
            kernel.attributes[CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES] = sections[".nv.constant3"].sh_size;
        } else if (symbol.st_size && home_name == ".nv.global") {
            image.globals[name] = std::string(symbol.st_size, '\0');
        } else if (symbol.st_size && (home_name == ".nv.global.init" || home_name == ".nv.constant3")) {
            image.globals[name] = std::string(file + home.sh_offset + symbol.st_value, symbol.st_size);
        }
    }
    return image;
}

// ---- PTX

// Words and single punctuation marks, without comments.
std::deque<std::string> tokenize(const char* at) {
    std::deque<std::string> tokens;
    while (*at) {
        size_t length = std::max<size_t>(strcspn(at, " \t\r\n()[]{},;=/"), 1);
        if (!strncmp(at, "//", 2)) {
            length = strcspn(at, "\n");
        } else if (!isspace((unsigned char)*at)) {
            tokens.emplace_back(at, length);
        }
        at += length;
    }
    return tokens;
}

struct PtxReader {
    std::deque<std::string> tokens;

    std::string next() {
        require(!tokens.empty(), CUDA_ERROR_INVALID_PTX);
        std::string token = tokens.front();
        tokens.pop_front();
        return token;
    }

    bool accept(const char* token) { return !tokens.empty() && tokens.front() == token && !next().empty(); }

    struct Variable {
        std::string name;
        size_t size = 0, alignment = 0;
    };

    // What follows a state space, as in `.align 8 .b8 name[16]` or `.u64 .ptr .align 1 name`.
    Variable variable() {
        Variable found;
        while ((found.name = next())[0] == '.') {
            if (found.name == ".align") {
                size_t alignment = atoi(next().c_str());
                if (!found.size) found.alignment = alignment;
            } else if (found.name == ".attribute") {
                while (next() != ")") continue;
            } else if (!found.size) {
                found.size = atoi(found.name.c_str() + 2) / 8;
            }
        }
        if (!found.alignment) found.alignment = std::max<size_t>(found.size, 1);
        if (accept("[")) found.size *= atoll(next().c_str()), accept("]");
        return found;
    }

    void entry(KernelImage& kernel) {
        size_t end = 0;
        for (std::string token; (token = next()) != "{" && token != ";";) {
            if (token == ".maxntid") {
                int threads = atoi(next().c_str());
                while (accept(",")) threads *= atoi(next().c_str());
                kernel.attributes[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = threads;
            } else if (token == ".param") {
                Variable found = variable();
                size_t offset = (end + found.alignment - 1) / found.alignment * found.alignment;
                kernel.parameters.push_back({offset, found.size});
                end = offset + found.size;
            }
        }
    }
};

Image parse_ptx(const char* text) {
    PtxReader reader{tokenize(text)};
    require(reader.accept(".version"), strstr(text, ".version") ? CUDA_ERROR_INVALID_PTX : CUDA_ERROR_INVALID_IMAGE);
    int major = 0, minor = 0, target = 0;
    sscanf(reader.next().c_str(), "%d.%d", &major, &minor);
    // PTX 8.x came with CUDA 12.x, and 9.x with 13.x. Unless a test chose the version, any installed NVRTC will do.
    int needed = 1000 * (major + 4) + 10 * minor;
    require(needed <= setting("DRIVER_VERSION", needed), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    require(reader.accept(".target") && sscanf(reader.next().c_str(), "sm_%d", &target) == 1, CUDA_ERROR_INVALID_PTX);
    require(target <= device_architecture(), CUDA_ERROR_INVALID_PTX);

    Image image;
    while (!reader.tokens.empty()) {
        std::string token = reader.next();
        if (token == ".entry") {
            std::string name = reader.next();
            reader.entry(image.kernels[name] = plain_kernel(target, device_architecture()));
        } else if (token == ".global" || token == ".const") {
            auto found = reader.variable();
            if (found.size) image.globals[found.name] = std::string(found.size, '\0');  // Initializers are not read.
        }
    }
    return image;
}

// ---- Fatbins

constexpr uint32_t fatbin_magic = 0xba55ed50;

Image parse_fatbin(const char* file) {
    const char* at = file + read<uint16_t>(file + 6);
    const char* ptx = nullptr;
    CUresult failure = CUDA_ERROR_NO_BINARY_FOR_GPU;
    for (const char* end = at + read<uint64_t>(file + 8); at < end;) {
        const char* payload = at + read<uint32_t>(at + 4);
        int kind = read<uint16_t>(at), architecture = read<uint32_t>(at + 28);
        bool compressed = read<uint32_t>(at + 16) != 0;
        if (compressed) failure = CUDA_ERROR_NOT_SUPPORTED;
        if (!compressed && kind == 2 && runs_cubin(architecture)) return parse_cubin(payload);
        if (!compressed && kind == 1 && architecture <= device_architecture()) ptx = payload;
        require(payload > at, CUDA_ERROR_INVALID_IMAGE);
        at = payload + read<uint64_t>(at + 8);
    }
    require(ptx, failure);
    return parse_ptx(ptx);
}

}  // namespace

Image parse_image(const void* data) {
    auto file = (const char*)data;
    require(file);
    if (!strncmp(file, ELFMAG, SELFMAG)) return parse_cubin(file);
    if (!strncmp(file, (const char*)&fatbin_magic, sizeof fatbin_magic)) return parse_fatbin(file);
    return parse_ptx(file);
}

}  // namespace fake
