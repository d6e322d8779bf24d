// The inner loops of drafting, on the same Python objects as their twins in mixture.py, ngram_table.py and suffix.py.
// A pass of the model empties the processor's caches, after which the interpreter needs over a millisecond for a tree.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace {

struct PythonError {};

// An owned reference. Making one from a failed call throws.
struct Ref {
    PyObject* object;
    explicit Ref(PyObject* created) : object(created) { if (!created) throw PythonError{}; }
    Ref(const Ref&) = delete;
    ~Ref() { Py_XDECREF(object); }
    operator PyObject*() const { return object; }
    PyObject* release() { return std::exchange(object, nullptr); }
};

template <class T> T checked(T value) {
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
    checked(PyList_Append(guesses, Ref(PyTuple_Pack(3, Ref(PyLong_FromLongLong(kind)).object, tokens.object, shares.object))));
}

int bit_length(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

// rank(evidence, weights by source and kind, none): see `_rank`.
PyObject* rank(PyObject* const* args) {
    std::vector<std::pair<double, long long>> scores;
    scores.reserve(64);
    double none = real(args[2]);
    for (Py_ssize_t s = 0, sources = size(args[0]); s < sources; s++) {
        Ref source = item(args[0], s), by_kind(PyObject_GetItem(args[1], item(source, 0))), guesses = item(source, 1);
        for (Py_ssize_t g = 0, count = size(guesses); g < count; g++) {
            Ref guess = item(guesses, g), weights(PyObject_GetItem(by_kind, item(guess, 0)));
            Ref tokens = item(guess, 1), probabilities = item(guess, 2);
            const double presence = real(item(weights, 0)), slope = real(item(weights, 1));
            none += real(item(weights, 2));
            for (Py_ssize_t t = 0, n = std::min(size(tokens), size(probabilities)); t < n; t++) {
                const long long token = integer(item(tokens, t));
                const double probability = real(item(probabilities, t));
                if (!(probability >= 0 && probability <= 1.001))
                    return PyErr_Format(PyExc_ValueError, "a guess has a probability outside 0 to 1");
                auto found = std::find_if(scores.begin(), scores.end(), [&](auto& entry) { return entry.second == token; });
                if (found == scores.end()) found = scores.insert(found, {0.0, token});
                found->first += presence + slope * std::sqrt(probability);
            }
        }
    }
    double peak = none, total = 0;
    for (auto& entry : scores) peak = std::max(peak, entry.first);
    for (auto& entry : scores) total += entry.first = std::exp(entry.first - peak);
    total += std::exp(none - peak);
    std::sort(scores.rbegin(), scores.rend());
    Ref ranked(PyList_New(scores.size()));
    for (size_t i = 0; i < scores.size(); i++) {
        Ref probability(PyFloat_FromDouble(scores[i].first / total)), token(PyLong_FromLongLong(scores[i].second));
        PyList_SetItem(ranked, i, Ref(PyTuple_Pack(2, probability.object, token.object)).release());
    }
    return ranked.release();
}

// learn(evidence, weights, ranked, actual, least rate, limit): see `_learn`.
PyObject* learn(PyObject* const* args) {
    const long long actual = integer(args[3]);
    const double least_rate = real(args[4]), limit = real(args[5]);
    Followers errors;
    double none = 0;
    for (Py_ssize_t i = 0, n = size(args[2]); i < n; i++) {
        Ref entry = item(args[2], i);
        const long long token = integer(item(entry, 1));
        errors.push_back({token, (token == actual) - real(item(entry, 0))});
        none -= errors.back().second;
    }
    for (Py_ssize_t s = 0, sources = size(args[0]); s < sources; s++) {
        Ref source = item(args[0], s), by_kind(PyObject_GetItem(args[1], item(source, 0))), guesses = item(source, 1);
        for (Py_ssize_t g = 0, count = size(guesses); g < count; g++) {
            Ref guess = item(guesses, g), weights(PyObject_GetItem(by_kind, item(guess, 0)));
            Ref tokens = item(guess, 1), probabilities = item(guess, 2);
            double w[4];
            for (int i = 0; i < 4; i++) w[i] = real(item(weights, i));
            for (Py_ssize_t t = 0, n = std::min(size(tokens), size(probabilities)); t < n; t++) {
                const long long token = integer(item(tokens, t));
                for (auto& [other, error] : errors)
                    if (other == token) w[0] += w[3] * error, w[1] += w[3] * error * std::sqrt(real(item(probabilities, t)));
            }
            w[2] += w[3] * none;
            w[3] = std::max(least_rate, w[3] * 0.99);
            for (int i = 0; i < 4; i++)
                checked(PySequence_SetItem(weights, i, Ref(PyFloat_FromDouble(std::clamp(w[i], -limit, limit)))));
        }
    }
    return PyFloat_FromDouble(none);
}

// ngram_guess(five addresses with the numbers of contexts and followers, context): see `NgramTable._guess`.
PyObject* ngram_guess(PyObject* const* args) {
    auto field = [&](int i) { return integer(item(args[0], i)); };
    const auto* contexts = (const int64_t*)field(0);
    const int32_t *starts = (const int32_t*)field(1), *totals = (const int32_t*)field(2);
    const int32_t *tokens = (const int32_t*)field(3), *counts = (const int32_t*)field(4);
    const long long known = field(5), followers = field(6), length = size(args[1]);

    // The four searches advance together, so that their cache misses overlap.
    int64_t keys[4] = {};
    long long places[4] = {}, found = 0;
    const long long longest = std::min(4LL, length);
    uint64_t state = 0;
    for (long long back = 0; back < longest; back++) {
        state = (state + integer(item(args[1], length - 1 - back)) + 1) * 0x9E3779B97F4A7C15ull;
        keys[back] = back << 40 | state >> 24;
    }
    for (long long left = known; left > 1; left -= left / 2)
        for (int i = 0; i < 4; i++) places[i] += (contexts[places[i] + left / 2] <= keys[i]) * (left / 2);
    while (known && found < longest && contexts[places[found]] == keys[found]) found++;

    Ref guesses(PyList_New(0));
    for (long long seen = 0, made = 0; found > 0 && made < 2 && seen < 32; found--) {
        const long long at = places[found - 1], total = totals[at];
        if (total <= seen) continue;
        Followers shares;
        for (long long i = std::max(0, starts[at]); i < std::min<long long>(starts[at + 1], followers); i++)
            shares.push_back({tokens[i], double(counts[i]) / total});
        append_guess(guesses, 100 * made++ + 10 * found + std::min(5, (bit_length(total) + 2) / 2), shares);
        seen = total;
    }
    return guesses.release();
}

// suffix_guess(followers by hash, lengths, branches, context, label): see `_guess`.
PyObject* suffix_guess(PyObject* const* args) {
    const long long end = size(args[3]), label = integer(args[4]);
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
    double seen = 0;
    for (auto match = matches.rbegin(); match != matches.rend(); ++match) {
        const auto [length, counts] = *match;
        const bool single = !PyDict_Check(counts);
        Followers followers;
        PyObject *token, *count;
        if (single) followers.push_back({integer(counts), 1.0});
        for (Py_ssize_t place = 0; !single && PyDict_Next(counts, &place, &token, &count);)
            followers.insert(followers.begin(), {integer(token), real(count)});
        double total = 0;
        for (auto& follower : followers) total += follower.second;
        if (total <= seen) continue;
        if (!single) {
            followers[0].second += 0.5;
            for (auto& follower : followers) follower.second /= total + 0.5;
            std::stable_sort(followers.begin(), followers.end(), [](auto& a, auto& b) { return a.second > b.second; });
            followers.resize(std::min(branches, followers.size()));
        }
        const long long digits = seen ? 1000 + 10 * std::min(length, 4LL) : 10 * length;
        append_guess(guesses, label + digits + std::min(bit_length(total), 3), followers);
        if (seen || length > 6) break;
        seen = total;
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

PyMethodDef methods[] = {
    {"rank", (PyCFunction)guarded<rank, 3>, METH_FASTCALL, nullptr},
    {"learn", (PyCFunction)guarded<learn, 6>, METH_FASTCALL, nullptr},
    {"ngram_guess", (PyCFunction)guarded<ngram_guess, 2>, METH_FASTCALL, nullptr},
    {"suffix_guess", (PyCFunction)guarded<suffix_guess, 5>, METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
