// Prints a checksum of seeded products in every block format, so that .ci/arm and .ci/x86 can compare instruction sets.
#include <termios.h>

#include <cstdio>
#include <random>
#include <vector>

#include "../hf_specprefill/kernels/cpu/matmul.h"

namespace {

struct Case {
    Format format;
    const char* name;
    int columns, bytes;
    std::vector<int> scales;  // the offsets of a block's fp16 fields
};

uint64_t checksum(const Case& c, Index n_tokens) {
    std::mt19937 random(n_tokens);
    const Index rows = 77, n_panels = 5, n_blocks = 3, columns = n_blocks * c.columns;
    std::vector<uint8_t> panels(n_panels * n_blocks * c.bytes * PANEL_ROWS);
    for (uint8_t& byte : panels) byte = random();
    for (Index block = 0; block < n_panels * n_blocks; block++)  // finite scales
        for (int offset : c.scales)
            for (int row = 0; row < PANEL_ROWS; row++)
                panels[(block * c.bytes + offset) * PANEL_ROWS + 2 * row + 1] = 0x20;
    for (Index block = 0; c.format == Format::MXFP4 && block < n_panels * n_blocks; block++)  // and finite exponents
        for (int row = 0; row < PANEL_ROWS; row++) panels[block * c.bytes * PANEL_ROWS + row] = 120 + row % 4;
    std::vector<float> x(n_tokens * columns), out(n_tokens * rows);
    for (float& value : x) value = int(random() % 2001 - 1000) / 64.0f;

    const Matrix matrix{panels.data(), nullptr, c.format, rows, columns, {}, 0};
    run_threads(1, matmul_scratch(n_tokens, columns),
                [&](Thread thread) { linear(thread, matrix, x.data(), n_tokens, out.data()); });
    uint64_t hash = 0;
    for (const float& value : out) hash = hash * 1000003 + read<uint32_t>(&value);
    return hash;
}

}  // namespace

int main() {
    const Case cases[] = {
        {Format::Q8_0, "Q8_0", 32, 34, {0}},      {Format::Q4_0, "Q4_0", 32, 18, {0}},
        {Format::Q5_0, "Q5_0", 32, 22, {0}},      {Format::Q4_K, "Q4_K", 256, 144, {0, 2}},
        {Format::Q5_K, "Q5_K", 256, 176, {0, 2}}, {Format::Q6_K, "Q6_K", 256, 210, {208}},
        {Format::Q4_1, "Q4_1", 32, 20, {0, 2}},   {Format::Q5_1, "Q5_1", 32, 24, {0, 2}},
        {Format::IQ4_NL, "IQ4_NL", 32, 18, {0}},  {Format::IQ4_XS, "IQ4_XS", 256, 136, {0}},
        {Format::MXFP4, "MXFP4", 32, 17, {}},     {Format::Q3_K, "Q3_K", 256, 110, {108}},
    };
    std::fprintf(stderr, "%d lanes, %s dot product instructions\n", LANES, has_dot_instructions() ? "with" : "without");
    for (const Case& c : cases)
        for (int n_tokens : {1, 2, 3, 4, 5, 6, 13})
            std::printf("%s, %d tokens: %016llx\n", c.name, n_tokens, (unsigned long long)checksum(c, n_tokens));
    tcdrain(1);  // under .ci/x86, the machine stops as soon as this program ends
}
