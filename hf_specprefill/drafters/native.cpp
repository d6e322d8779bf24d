// The inner loops of drafting, on the same Python objects as their twins in mixture.py, ngram_table.py and suffix.py.
// A pass of the model empties the processor's caches, after which the interpreter needs over a millisecond for a tree.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>
#include <vector>

namespace {

// Thrown once Python's error indicator is set.
struct PythonError {};

[[noreturn]] void fail(PyObject* type, const char* message) {
    PyErr_SetString(type, message);
    throw PythonError{};
}

// An owned reference. Making one from a failed call throws.
struct Ref {
    PyObject* object;
    explicit Ref(PyObject* created) : object(created) {
        if (!created) throw PythonError{};
    }
    Ref(const Ref&) = delete;
    ~Ref() { Py_XDECREF(object); }
    operator PyObject*() const { return object; }
    PyObject* release() { return std::exchange(object, nullptr); }
};

template <class T>
T checked(T value) {
    if (value == T(-1) && PyErr_Occurred()) throw PythonError{};
    return value;
}

Ref item(PyObject* sequence, Py_ssize_t index) { return Ref(PySequence_GetItem(sequence, index)); }
Py_ssize_t size(PyObject* sequence) { return checked(PySequence_Size(sequence)); }
long long integer(PyObject* value) { return checked(PyLong_AsLongLong(value)); }
double real(PyObject* value) { return checked(PyFloat_AsDouble(value)); }

using Followers = std::vector<std::pair<long long, double>>;

void append_guess(PyObject* guesses, long long kind, const Followers& followers) {
    Ref tokens(PyTuple_New(followers.size())), shares(PyTuple_New(followers.size()));
    for (size_t i = 0; i < followers.size(); i++) {
        PyTuple_SetItem(tokens, i, Ref(PyLong_FromLongLong(followers[i].first)).release());
        PyTuple_SetItem(shares, i, Ref(PyFloat_FromDouble(followers[i].second)).release());
    }
    checked(PyList_Append(guesses,
                          Ref(PyTuple_Pack(3, Ref(PyLong_FromLongLong(kind)).object, tokens.object, shares.object))));
}

int bit_length(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

// rank(evidence, weights by source and kind, none_score): see `_rank`.
PyObject* rank(PyObject* const* args) {
    std::vector<std::pair<double, long long>> scores;
    scores.reserve(64);
    double none_score = real(args[2]);
    for (Py_ssize_t s = 0, sources = size(args[0]); s < sources; s++) {
        Ref source = item(args[0], s), by_kind(PyObject_GetItem(args[1], item(source, 0))), guesses = item(source, 1);
        for (Py_ssize_t g = 0, count = size(guesses); g < count; g++) {
            Ref guess = item(guesses, g), weights(PyObject_GetItem(by_kind, item(guess, 0)));
            Ref tokens = item(guess, 1), probabilities = item(guess, 2);
            const double presence = real(item(weights, 0)), slope = real(item(weights, 1));
            none_score += real(item(weights, 2));
            for (Py_ssize_t t = 0, n = std::min(size(tokens), size(probabilities)); t < n; t++) {
                const long long token = integer(item(tokens, t));
                const double probability = real(item(probabilities, t));
                if (!(probability >= 0 && probability <= 1.001))
                    fail(PyExc_ValueError, "a guess has a probability outside 0 to 1");
                auto score =
                    std::find_if(scores.begin(), scores.end(), [&](auto& entry) { return entry.second == token; });
                if (score == scores.end()) score = scores.insert(score, {0.0, token});
                score->first += presence + slope * std::sqrt(probability);
            }
        }
    }
    double peak = none_score, total = 0;
    for (auto& entry : scores) peak = std::max(peak, entry.first);
    for (auto& entry : scores) {
        entry.first = std::exp(entry.first - peak);
        total += entry.first;
    }
    total += std::exp(none_score - peak);
    std::sort(scores.rbegin(), scores.rend());
    Ref ranked(PyList_New(scores.size()));
    for (size_t i = 0; i < scores.size(); i++) {
        Ref probability(PyFloat_FromDouble(scores[i].first / total)), token(PyLong_FromLongLong(scores[i].second));
        PyList_SetItem(ranked, i, Ref(PyTuple_Pack(2, probability.object, token.object)).release());
    }
    return ranked.release();
}

constexpr double RATE_DECAY = 0.99;

// learn(evidence, weights, ranked, actual, min_rate, limit): see `_learn`.
PyObject* learn(PyObject* const* args) {
    const long long actual = integer(args[3]);
    const double min_rate = real(args[4]), limit = real(args[5]);
    Followers errors;
    double none_error = 0;
    for (Py_ssize_t i = 0, n = size(args[2]); i < n; i++) {
        Ref entry = item(args[2], i);
        const long long token = integer(item(entry, 1));
        errors.push_back({token, (token == actual) - real(item(entry, 0))});
        none_error -= errors.back().second;
    }
    for (Py_ssize_t s = 0, sources = size(args[0]); s < sources; s++) {
        Ref source = item(args[0], s), by_kind(PyObject_GetItem(args[1], item(source, 0))), guesses = item(source, 1);
        for (Py_ssize_t g = 0, count = size(guesses); g < count; g++) {
            Ref guess = item(guesses, g), weights(PyObject_GetItem(by_kind, item(guess, 0)));
            Ref tokens = item(guess, 1), probabilities = item(guess, 2);
            double presence = real(item(weights, 0)), slope = real(item(weights, 1));
            const double doubt = real(item(weights, 2)), rate = real(item(weights, 3));
            for (Py_ssize_t t = 0, n = std::min(size(tokens), size(probabilities)); t < n; t++) {
                const long long token = integer(item(tokens, t));
                for (auto& [other, error] : errors) {
                    if (other != token) continue;
                    presence += rate * error;
                    slope += rate * error * std::sqrt(real(item(probabilities, t)));
                }
            }
            const double stepped[] = {presence, slope, doubt + rate * none_error,
                                      std::max(min_rate, rate * RATE_DECAY)};
            for (int i = 0; i < 4; i++)
                checked(PySequence_SetItem(weights, i, Ref(PyFloat_FromDouble(std::clamp(stepped[i], -limit, limit)))));
        }
    }
    return PyFloat_FromDouble(none_error);
}

// The numbers in a bytes object, which the array keeps alive. Every access is checked.
template <class T>
class Array {
public:
    Array(PyObject* buffers, Py_ssize_t index) : owner_(item(buffers, index)) {
        char* bytes;
        Py_ssize_t n_bytes;
        checked(PyBytes_AsStringAndSize(owner_, &bytes, &n_bytes));
        if (n_bytes % sizeof(T)) fail(PyExc_ValueError, "an n-gram array ends in the middle of a number");
        bytes_ = bytes;
        size_ = n_bytes / sizeof(T);
    }

    long long size() const { return size_; }

    T operator[](long long index) const {
        if (index < 0 || index >= size_) fail(PyExc_IndexError, "the n-gram arrays do not fit together");
        T value;
        std::memcpy(&value, bytes_ + index * sizeof(T), sizeof(T));  // Python promises no alignment
        return value;
    }

private:
    Ref owner_;
    const char* bytes_;
    long long size_;
};

// These follow the constants of ngram_table.py.
constexpr int MAX_CONTEXT = 4, HASH_BITS = 40, ENOUGH_OCCURRENCES = 32;
constexpr uint64_t HASH_MULTIPLIER = 0x9E3779B97F4A7C15;

// See `_kind` in ngram_table.py.
long long ngram_kind(int backoffs, int length, uint64_t occurrences) {
    return 100 * backoffs + 10 * length + std::min(5, (bit_length(occurrences) + 2) / 2);
}

// ngram_guess(the bytes of the table's five arrays, context): see `NgramTable._guess`.
PyObject* ngram_guess(PyObject* const* args) {
    const Array<int64_t> contexts(args[0], 0);
    const Array<int32_t> starts(args[0], 1), totals(args[0], 2), tokens(args[0], 3), counts(args[0], 4);
    const Py_ssize_t end = size(args[1]);
    const int longest = contexts.size() ? std::min<Py_ssize_t>(MAX_CONTEXT, end) : 0;

    int64_t keys[MAX_CONTEXT] = {};
    uint64_t hash = 0;
    for (int back = 0; back < longest; back++) {
        hash = (hash + integer(item(args[1], end - 1 - back)) + 1) * HASH_MULTIPLIER;
        keys[back] = uint64_t(back) << HASH_BITS | hash >> (64 - HASH_BITS);
    }
    // The binary searches for all lengths advance together, so that their cache misses overlap.
    long long indices[MAX_CONTEXT] = {};
    for (long long left = contexts.size(); left > 1; left -= left / 2)
        for (int i = 0; i < MAX_CONTEXT; i++) indices[i] += (contexts[indices[i] + left / 2] <= keys[i]) * (left / 2);
    int length = 0;
    while (length < longest && contexts[indices[length]] == keys[length]) length++;

    Ref guesses(PyList_New(0));
    long long longer_total = 0;
    for (int backoffs = 0; length > 0 && backoffs < 2 && longer_total < ENOUGH_OCCURRENCES; length--) {
        const long long index = indices[length - 1], total = totals[index];
        if (total <= longer_total) continue;
        Followers shares;
        for (long long i = starts[index]; i < starts[index + 1]; i++)
            shares.push_back({tokens[i], double(counts[i]) / total});
        append_guess(guesses, ngram_kind(backoffs++, length, total), shares);
        longer_total = total;
    }
    return guesses.release();
}

constexpr long long SUFFIX_BACKOFF_LENGTH = 6;

// See `_kind` in suffix.py.
long long suffix_kind(long long origin, long long length, uint64_t occurrences, bool is_backoff) {
    const long long match = is_backoff ? 1000 + 10 * std::min(length, 4LL) : 10 * length;
    return origin + match + std::min(bit_length(occurrences), 3);
}

// suffix_guess(followers by hash, lengths, branches, context, origin): see `_guess`.
PyObject* suffix_guess(PyObject* const* args) {
    const long long end = size(args[3]), origin = integer(args[4]);
    const size_t branches = integer(args[2]);
    std::vector<std::pair<long long, PyObject*>> matches;
    for (Py_ssize_t i = 0, n = size(args[1]); i < n; i++) {
        const long long length = integer(item(args[1], i));
        if (length > end) break;
        const Py_hash_t hash = checked(PyObject_Hash(Ref(PyTuple_GetSlice(args[3], end - length, end))));
        PyObject* counts = PyDict_GetItem(args[0], Ref(PyLong_FromSsize_t(hash)));
        if (!counts) break;
        matches.push_back({length, counts});
    }
    Ref guesses(PyList_New(0));
    double longer_total = 0;
    for (auto match = matches.rbegin(); match != matches.rend(); ++match) {
        const auto [length, counts] = *match;
        const bool single = !PyDict_Check(counts);
        Followers followers;
        PyObject *token, *count;
        if (single) followers.push_back({integer(counts), 1.0});
        for (Py_ssize_t position = 0; !single && PyDict_Next(counts, &position, &token, &count);)
            followers.insert(followers.begin(), {integer(token), real(count)});
        double total = 0;
        for (auto& follower : followers) total += follower.second;
        if (total <= longer_total) continue;
        if (!single) {
            followers[0].second += 0.5;
            for (auto& follower : followers) follower.second /= total + 0.5;
            std::stable_sort(followers.begin(), followers.end(), [](auto& a, auto& b) { return a.second > b.second; });
            followers.resize(std::min(branches, followers.size()));
        }
        append_guess(guesses, suffix_kind(origin, length, total, longer_total > 0), followers);
        if (longer_total > 0 || length > SUFFIX_BACKOFF_LENGTH) break;
        longer_total = total;
    }
    return guesses.release();
}

template <PyObject* (*function)(PyObject* const*), Py_ssize_t ARITY>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != ARITY) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", ARITY);
    try {
        return function(args);
    } catch (const PythonError&) {
        return nullptr;
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

// The table of methods stores every signature as a PyCFunction, and METH_FASTCALL names the real one.
template <PyObject* (*function)(PyObject* const*), Py_ssize_t ARITY>
PyCFunction method() {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<function, ARITY>));
}

PyMethodDef methods[] = {
    {"rank", method<rank, 3>(), METH_FASTCALL, nullptr},
    {"learn", method<learn, 6>(), METH_FASTCALL, nullptr},
    {"ngram_guess", method<ngram_guess, 2>(), METH_FASTCALL, nullptr},
    {"suffix_guess", method<suffix_guess, 5>(), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
