// A kernel in another language, with all that it takes to be examined. docs/doctor-protocol.md has the protocol.
//
//     c++ -O2 -std=c++17 kernel.cpp -o kernel
//     heedful doctor --exec ./kernel
//     heedful doctor --exec './kernel --forget-the-tail'
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

// Dense [batch, length, heads, dim], since the greeting does not ask for strides.
struct Tensor {
    int batch = 0, length = 0, heads = 0, dim = 0;
    std::vector<float> values;

    float* row(int b, int position, int head) { return &values[((size_t(b) * length + position) * heads + head) * dim]; }
};

constexpr int TILE = 32;

// Put your own kernel here.
void attention(Tensor& q, Tensor& k, Tensor& v, Tensor& out, float scale, bool causal, bool forget_the_tail) {
    for (int b = 0; b < q.batch; b++)
        for (int head = 0; head < q.heads; head++)
            for (int i = 0; i < q.length; i++) {
                const int kv_head = head / (q.heads / k.heads);
                const int visible = causal ? i + 1 + k.length - q.length : k.length;
                float max = -INFINITY, sum = 0, *sums = out.row(b, i, head);
                for (int first = 0; first < visible; first += TILE) {
                    float scores[TILE];
                    for (int j = first; j < first + TILE; j++) {
                        float dot = 0;
                        for (int c = 0; j < k.length && c < q.dim; c++) dot += q.row(b, i, head)[c] * k.row(b, j, kv_head)[c];
                        scores[j - first] = j < visible || (forget_the_tail && !causal) ? scale * dot : -INFINITY;
                    }
                    const float new_max = std::max(max, *std::max_element(scores, scores + TILE));
                    const float correction = std::exp(max - new_max);
                    max = new_max, sum *= correction;
                    for (int c = 0; c < v.dim; c++) sums[c] *= correction;
                    for (int j = first; j < first + TILE; j++) {
                        const float weight = std::exp(scores[j - first] - max);
                        sum += weight;
                        for (int c = 0; j < k.length && c < v.dim; c++) sums[c] += weight * v.row(b, j, kv_head)[c];
                    }
                }
                for (int c = 0; sum > 0 && c < v.dim; c++) sums[c] /= sum;
            }
}

// `word` is FILE:DTYPE:SHAPE:STRIDES:OFFSET. False if the dtype is not f32.
bool load(const std::string& folder, const std::string& word, Tensor& t) {
    const size_t colon = word.find(':');
    if (std::sscanf(word.c_str() + colon, ":f32:%d,%d,%d,%d", &t.batch, &t.length, &t.heads, &t.dim) != 4) return false;
    t.values.resize(size_t(t.batch) * t.length * t.heads * t.dim);
    std::ifstream(folder + word.substr(0, colon), std::ios::binary).read((char*)t.values.data(), 4 * t.values.size());
    return true;
}

int main(int argc, char** argv) {
    const char* variable = std::getenv("HEEDFUL_FOLDER");
    if (!variable) return std::cerr << "run me with: heedful doctor --exec " << argv[0] << "\n", 2;
    const std::string folder = std::string(variable) + "/";
    const bool forget_the_tail = argc > 1 && std::string(argv[1]) == "--forget-the-tail";

    std::cout << "heedful: takes causal scale" << std::endl;
    for (std::string line; std::getline(std::cin, line);) {
        std::map<std::string, std::string> words;
        std::istringstream stream(line);
        for (std::string word; stream >> word;) words[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);

        Tensor q, k, v;
        if (!load(folder, words["q"], q) || !load(folder, words["k"], k) || !load(folder, words["v"], v)) {
            std::cout << "heedful: refused only f32 is supported" << std::endl;
            continue;
        }
        Tensor out{q.batch, q.length, q.heads, v.dim, std::vector<float>(size_t(q.batch) * q.length * q.heads * v.dim)};
        const float scale = words.count("scale") ? std::stof(words["scale"]) : 1 / std::sqrt(float(q.dim));
        attention(q, k, v, out, scale, words.count("causal"), forget_the_tail);
        std::ofstream(folder + "out.bin", std::ios::binary).write((char*)out.values.data(), 4 * out.values.size());
        std::cout << "heedful: done" << std::endl;
    }
}
