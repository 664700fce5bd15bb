//! A position in config text, and the tokens that can be read there.

use std::path::Path;
use std::sync::Arc;

use crate::config::error::{Origin, Problem, quote};
use crate::config::value::Value;

/// Reads text whose line ends are all `\n`.
pub(super) struct Cursor<'a> {
    rest: &'a str,
    pub file: Arc<Path>,
    line: usize,
}

/// A value without quotes or brackets.
pub(super) enum Word {
    Value(Value),
    Variable(String),
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, file: Arc<Path>) -> Self {
        Self { rest: text, file, line: 1 }
    }

    pub fn origin(&self) -> Origin {
        Origin::Line(self.file.clone(), self.line)
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn eat(&mut self, any_of: &[char]) -> bool {
        self.peek().filter(|c| any_of.contains(c)).map(|c| self.take(c.len_utf8())).is_some()
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.line += taken.bytes().filter(|&byte| byte == b'\n').count();
        taken
    }

    fn take_until(&mut self, stop: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(stop).unwrap_or(self.rest.len()))
    }

    /// Skips white space within the line.
    pub fn skip_blanks(&mut self) {
        self.take_until(|c| c == '\n' || !is_space(c));
    }

    /// Skips white space, line ends included.
    pub fn skip_space(&mut self) {
        self.take_until(|c| !is_space(c));
    }

    /// Skips white space and a comment, up to the line's end.
    pub fn skip_trailer(&mut self) {
        self.skip_blanks();
        if self.rest.starts_with('#') || self.rest.starts_with("//") {
            self.take_until(|c| c == '\n');
        }
    }

    /// Skips white space, line ends and comments.
    pub fn skip_filler(&mut self) {
        self.skip_trailer();
        while self.eat(&['\n']) {
            self.skip_trailer();
        }
    }

    pub fn expected(&self, what: &str) -> Problem {
        let found = match self.peek() {
            None => "the end of the text".into(),
            Some('\n') => "the end of the line".into(),
            Some(c) => format!("{c:?}"),
        };
        self.origin().problem(format!("expected {what}, found {found}"))
    }

    /// Reads a key, and says whether it is the `include` directive instead.
    pub fn key(&mut self) -> Result<(&'a str, bool), Problem> {
        match self.peek() {
            Some('"' | '\'') => Ok((self.verbatim()?, false)),
            None | Some(':' | '=' | ',' | ';' | '[' | ']' | '{' | '}') => Err(self.expected("a key")),
            Some(_) => {
                let key = self.take_until(|c| is_space(c) || c == ':' || c == '=');
                if key.ends_with('{') {
                    return Err(self.origin().problem(format!("{} needs a space before its '{{'", quote(key))));
                }
                Ok((key, key.eq_ignore_ascii_case("include") && self.peek().is_some_and(is_space)))
            }
        }
    }

    pub fn include_path(&mut self) -> Result<&'a str, Problem> {
        self.skip_blanks();
        match self.peek() {
            Some('"' | '\'') => self.verbatim(),
            None | Some('\n' | '[' | '{' | '(' | ';' | '}' | ':' | '=') => Err(self.expected("a file to include")),
            Some(_) => Ok(self.take_until(|c| matches!(c, ' ' | '\t' | '\n' | ';' | '}'))),
        }
    }

    /// Reads from the quote at the cursor to its twin, with no escapes.
    pub fn verbatim(&mut self) -> Result<&'a str, Problem> {
        let (origin, mark) = (self.origin(), self.take(1));
        let end = self.rest.find(mark).ok_or_else(|| origin.problem(format!("this {mark} is never closed")))?;
        Ok(&self.take(end + 1)[..end])
    }

    pub fn double_quoted(&mut self) -> Result<String, Problem> {
        let origin = self.origin();
        self.take(1);
        let text = self.unescape_until(|c| c == '"')?;
        if self.eat(&['"']) { Ok(text) } else { Err(origin.problem("this \" is never closed")) }
    }

    /// Reads from the `(` at the cursor to a `)` that is alone on its line.
    pub fn block(&mut self) -> Result<&'a str, Problem> {
        self.take(1);
        let end = self.rest.find("\n)\n").or_else(|| self.rest.strip_suffix("\n)").map(str::len));
        let end = end.ok_or_else(|| self.origin().problem("this ( is never closed by a ) alone on its line"))?;
        Ok(&self.take(end + 2)[..=end])
    }

    pub fn word(&mut self) -> Result<Word, Problem> {
        let start = self.rest;
        let text = match self.numeral_before_comment() {
            Some(bytes) => self.take(bytes).into(),
            None => self.unescape_until(ends_word)?,
        };
        let has_escapes = start.len() - self.rest.len() != text.len();
        // nats-server ends a word at a single quote and drops it, so passwords written that way are in use without it.
        if self.eat(&['\'']) || has_escapes {
            return Ok(Word::Value(Value::Text(text)));
        }
        match text.strip_prefix('$') {
            // A bcrypt hash needs no quotes.
            Some(name) if !name.starts_with("2a$") => Ok(Word::Variable(name.into())),
            _ => classify(text).map(Word::Value).map_err(|cause| self.origin().problem(cause)),
        }
    }

    /// Whether a word comes next that is not a variable with a name of the usual kind, like `$DB_PASSWORD`.
    pub fn is_at_plain_word(&self) -> bool {
        let word = &self.rest[..self.rest.find(ends_word).unwrap_or(self.rest.len())];
        let is_name = |name: &str| name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'{'));
        !word.is_empty() && !word.starts_with(['{', '[', '"', '(']) && !word.strip_prefix('$').is_some_and(is_name)
    }

    /// A comment may touch a negative or dotted numeral (`-1#off`); in any other word, `#` and `//` are text.
    fn numeral_before_comment(&self) -> Option<usize> {
        let end = self.rest.find(|c: char| !matches!(c, '0'..='9' | '.' | ':' | '-'))?;
        let (numeral, after) = self.rest.split_at(end);
        let is_numeral = numeral.starts_with('-') || numeral.split_once('.').is_some_and(|(whole, _)| is_digits(whole));
        (is_numeral && (after.starts_with('#') || after.starts_with("//"))).then_some(end)
    }

    fn unescape_until(&mut self, stop: impl Fn(char) -> bool) -> Result<String, Problem> {
        let mut bytes = Vec::new();
        loop {
            bytes.extend_from_slice(self.take_until(|c| c == '\\' || stop(c)).as_bytes());
            if !self.eat(&['\\']) {
                return String::from_utf8(bytes).map_err(|_| self.origin().problem("the \\x escapes are not UTF-8"));
            }
            bytes.push(self.escape()?);
        }
    }

    fn escape(&mut self) -> Result<u8, Problem> {
        let byte = match self.peek() {
            Some('t') => b'\t',
            Some('n') => b'\n',
            Some('r') => b'\r',
            Some('"') => b'"',
            Some('\\') => b'\\',
            Some('x') => {
                let digits = self.rest.get(1..3).filter(|digits| !digits.starts_with('+'));
                let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
                let byte = byte.ok_or_else(|| self.origin().problem("expected two hexadecimal digits after \\x"))?;
                self.take(3);
                return Ok(byte);
            }
            _ => return Err(self.expected(r#"t, n, r, x, " or \ after a backslash (single quotes have no escapes)"#)),
        };
        self.take(1);
        Ok(byte)
    }
}

/// A byte order mark counts, because files that were joined have one in the middle.
fn is_space(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

fn ends_word(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\n' | ';' | ',' | ']' | '}' | '\'')
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Gives a word the type that its shape suggests; what has no such shape is a string.
pub(in crate::config) fn classify(word: String) -> Result<Value, String> {
    let lower = word.to_ascii_lowercase();
    match lower.as_str() {
        "true" | "yes" | "on" => return Ok(Value::Bool(true)),
        "false" | "no" | "off" => return Ok(Value::Bool(false)),
        _ => {}
    }
    let out_of_range = || format!("the number {} is out of range", quote(&word));
    let suffix = lower.strip_prefix('-').unwrap_or(&lower).trim_start_matches(|c: char| c.is_ascii_digit());
    let number = &lower[..lower.len() - suffix.len()];
    if matches!(number, "" | "-") {
        Ok(Value::Text(word))
    } else if suffix.is_empty() {
        number.parse().map(Value::Integer).map_err(|_| out_of_range())
    } else if let Some(factor) = size_factor(suffix) {
        let size = number.parse().ok().and_then(|number| factor.checked_mul(number)).ok_or_else(out_of_range)?;
        Ok(Value::Size(size, word))
    } else if suffix.strip_prefix('.').is_some_and(is_digits) {
        lower.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float).ok_or_else(out_of_range)
    } else if word.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte }).eq(*b"0000-00-00T00:00:00Z") {
        word.parse().map(Value::Date).map_err(|_| format!("{word} is not a date that exists"))
    } else {
        Ok(Value::Text(word))
    }
}

fn size_factor(suffix: &str) -> Option<i64> {
    let (prefix, rest) = suffix.split_at_checked(1)?;
    let base: i64 = match rest {
        "" => 1000,
        "b" | "i" | "ib" => 1024,
        _ => return None,
    };
    Some(base.pow("kmgtpe".find(prefix)? as u32 + 1))
}
