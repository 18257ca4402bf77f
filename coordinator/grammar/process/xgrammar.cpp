extern "C" {
#include "coordinator/grammar/process/xgrammar.h"
}

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <iostream>
#include <sstream>
#include <unordered_map>

namespace {

std::optional<xgrammar::GrammarCompiler> compiler;
std::optional<xgrammar::CompiledGrammar> grammar;
std::unordered_map<uint64_t, xgrammar::GrammarMatcher> matchers;

// Drops the time and the place in XGrammar's source, and keeps only printable ASCII.
void refuse(gl_error *err, std::string message) {
    size_t place = message.rfind(".cc:", message.find('\n'));
    if (place != std::string::npos)
        message.erase(0, message.find(' ', place) + 1);
    const std::string check = " is false: ";
    if (message.rfind("Check failed: ", 0) == 0 && message.find(check) != std::string::npos)
        message.erase(0, message.find(check) + check.size());
    if (message.rfind("Warning: ", 0) == 0)
        message.replace(0, message.find(':'), "it cannot be enforced in full");
    message.erase(std::min(message.find('\n'), message.size()));
    for (char &c : message)
        c = c >= ' ' && c <= '~' ? c : '?';
    err->status = GL_INVALID_ARGUMENT;
    message.copy(err->message, sizeof err->message - 1);
}

// Escaped punctuation stands for itself in every dialect, though XGrammar warns of it.
bool is_harmless(const std::string &warning) {
    size_t at = warning.find('\\', warning.find("Escape sequence"));
    return at != std::string::npos && !isalnum(static_cast<unsigned char>(warning[at + 1]));
}

void fill_rows(gl_query_message query, const int32_t *tokens, uint32_t words, uint32_t *rows) {
    xgrammar::GrammarMatcher &matcher = matchers.try_emplace(query.matcher, *grammar).first->second;
    for (uint32_t i = 0; i < query.fresh; i++)
        if (!matcher.AcceptToken(*tokens++))
            throw std::runtime_error("a token does not match");
    int drafts = 0;
    for (uint32_t row = 0; row < query.rows; row++, rows += 1 + words) {
        if (row > 0 && !matcher.AcceptToken(tokens[drafts]))
            break;
        drafts += row > 0;
        int64_t length = words;
        DLTensor mask = {rows + 1, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &length, nullptr, 0};
        matcher.FillNextTokenBitmask(&mask);
        *rows = matcher.IsCompleted() ? GL_ROW_COMPLETE : GL_ROW_OPEN;
    }
    matcher.Rollback(drafts);
}

} // namespace

bool gl_xgrammar_load_vocabulary(uint32_t tokens, const uint32_t *sizes, const char *bytes) try {
    std::vector<std::string> vocabulary;
    for (uint32_t id = 0; id < tokens; bytes += sizes[id++])
        vocabulary.emplace_back(bytes, sizes[id]);
    // Each request has stop tokens of its own, which the coordinator adds to the masks.
    xgrammar::TokenizerInfo info(vocabulary, xgrammar::VocabType::RAW, std::nullopt,
                                 std::vector<int32_t>{});
    compiler.emplace(info, 1);
    return true;
} catch (const std::exception &) {
    return false;
}

gl_compiled_message gl_xgrammar_compile(const char *format) {
    gl_compiled_message result = {};
    std::stringstream warnings;
    std::streambuf *log = std::cerr.rdbuf(warnings.rdbuf());
    try {
        grammar = compiler->CompileStructuralTag(
            std::string(R"({"type":"structural_tag","format":)") + format + "}");
        result.bytes = grammar->MemorySizeBytes() + compiler->GetCacheSizeBytes();
        for (std::string line; result.error.status == GL_OK && std::getline(warnings, line);)
            if (!is_harmless(line))
                refuse(&result.error, line);
    } catch (const std::bad_alloc &) {
        refuse(&result.error, "it is too large: compiling it takes over " +
                                  std::to_string(GL_GRAMMAR_MEMORY >> 20) + " MiB");
    } catch (const std::exception &failure) {
        refuse(&result.error, failure.what());
    }
    std::cerr.rdbuf(log);
    return result;
}

void gl_xgrammar_answer(gl_query_message query, const int32_t *tokens, uint32_t words,
                        uint32_t *rows) try {
    for (size_t row = 0; row < query.rows; row++)
        rows[row * (1 + words)] = GL_ROW_UNREACHED;
    if (query.rows > 0)
        fill_rows(query, tokens, words, rows);
    else
        matchers.erase(query.matcher);
} catch (const std::exception &) {
    rows[0] = GL_ROW_FAILED;
}
