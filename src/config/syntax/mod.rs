//! Reads nats-server's config syntax into a tree, in bounded time, memory and stack whatever the input.
//!
//! The tree has its includes and variables resolved. Reading stops at the first syntax error, and knows nothing of
//! what keys mean. It descends recursively: `document`, `entry`, `value`, then `map` or `array`.

mod cursor;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{iter, mem};

use super::error::{Origin, Problem, quote};
use super::source::Source;
use super::value::{Entry, Value};
use crate::base::text::Text;
pub(super) use cursor::classify;
use cursor::{Cursor, Word};

/// Text read in all, counting a file or an environment variable each time that it is used.
const INPUT_BYTES_MAX: usize = 64 << 20;
const FILES_MAX: usize = 10_000;
/// Files that include each other in a chain; and, apart from that, environment variables that refer to each other.
const CHAIN_MAX: usize = 16;
/// Maps and arrays inside each other, through includes and variables too.
const NESTING_MAX: usize = 64;
/// The tree's size with every variable written out, which bounds whatever walks it.
const EXPANDED_BYTES_MAX: usize = 256 << 20;
/// What a value counts toward that size, besides its text.
const VALUE_BYTES: usize = 128;

/// Keys whose values no message may repeat, even in part.
const SECRET_KEYS: [&str; 9] =
    ["password", "pass", "token", "key", "ek", "encryption_key", "prev_key", "prev_ek", "prev_encryption_key"];

/// Reads a file and everything that it includes.
pub(super) fn read(path: &Path, source: &dyn Source) -> Result<Vec<Entry>, Problem> {
    let mut reader = Reader {
        source,
        scope: Scope::default(),
        outer_scopes: Vec::new(),
        open_files: Vec::new(),
        open_variables: Vec::new(),
        files_read: 0,
        input_bytes: 0,
        expanded_bytes: 0,
        nesting: 0,
        bare_secret: None,
    };
    let path: Arc<Path> = path.into();
    let scope = reader.file(path.clone(), &Origin::File(path))?;
    Ok(scope.into_slots().map(|slot| slot.entry).collect())
}

/// What using a value as a variable adds to the tree.
#[derive(Clone, Copy, Default)]
struct Extent {
    bytes: usize,
    nesting: usize,
}

struct Slot {
    entry: Entry,
    extent: Extent,
}

/// A map that is being read, whose keys so far are the variables in reach.
#[derive(Default)]
struct Scope {
    /// `None` where a later entry took the key over.
    slots: Vec<Option<Slot>>,
    positions: HashMap<String, usize>,
}

impl Scope {
    fn insert(&mut self, slot: Slot) {
        if let Some(earlier) = self.positions.insert(slot.entry.key.clone(), self.slots.len()) {
            self.slots[earlier] = None;
        }
        self.slots.push(Some(slot));
    }

    fn get_mut(&mut self, key: &str) -> Option<&mut Slot> {
        self.slots[*self.positions.get(key)?].as_mut()
    }

    fn into_slots(self) -> impl Iterator<Item = Slot> {
        self.slots.into_iter().flatten()
    }
}

/// A value, and how deep the maps and arrays in it go.
type Nested = (Rc<Value>, usize);

struct Reader<'a> {
    source: &'a dyn Source,
    scope: Scope,
    outer_scopes: Vec<Scope>,
    open_files: Vec<PathBuf>,
    open_variables: Vec<String>,
    files_read: usize,
    input_bytes: usize,
    expanded_bytes: usize,
    nesting: usize,
    /// The line of the last secret without quotes, where a stray word may be a piece of it.
    bare_secret: Option<Origin>,
}

impl Reader<'_> {
    fn file(&mut self, path: Arc<Path>, wanted_at: &Origin) -> Result<Scope, Problem> {
        let refuse = |cause: &str| match wanted_at {
            Origin::File(_) => wanted_at.problem(format!("cannot read the file: {cause}")),
            _ => wanted_at.problem(format!("cannot include {}: {cause}", path.display())),
        };
        let identity = join(Path::new(""), &path);
        if self.open_files.contains(&identity) {
            return Err(refuse("the includes form a loop"));
        }
        if self.open_files.len() == CHAIN_MAX {
            return Err(refuse(&format!("includes are more than {CHAIN_MAX} files deep")));
        }
        self.files_read += 1;
        if self.files_read > FILES_MAX {
            return Err(refuse(&format!("the configuration has more than {FILES_MAX} files")));
        }
        let bytes = self.source.file(&path, INPUT_BYTES_MAX - self.input_bytes + 1);
        let bytes = bytes.map_err(|error| refuse(&error.to_string()))?;
        self.count_input(bytes.len()).map_err(|cause| refuse(&cause))?;
        let text = Text::decode(&bytes).strict().map_err(|it| Origin::Line(path.clone(), it.line).problem(it.cause))?;
        self.open_files.push(identity);
        let (result, scope) = self.in_isolation(|reader| reader.document(&mut Cursor::new(&text, path)));
        self.open_files.pop();
        result.map(|()| scope)
    }

    /// As in nats-server, an included file or an environment variable sees none of the variables around its use.
    fn in_isolation<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, Scope) {
        let (scope, outer_scopes) = (mem::take(&mut self.scope), mem::take(&mut self.outer_scopes));
        let result = read(self);
        self.outer_scopes = outer_scopes;
        (result, mem::replace(&mut self.scope, scope))
    }

    fn document(&mut self, cursor: &mut Cursor) -> Result<(), Problem> {
        loop {
            cursor.skip_filler();
            let origin = cursor.origin();
            if cursor.peek().is_none() {
                return Ok(());
            } else if cursor.eat(&['{']) {
                // Braces around top-level entries, as in JSON, open no scope.
                self.entries(cursor, &origin)?;
            } else if cursor.eat(&['}']) {
                // nats-server lets one spare brace end a file.
                cursor.skip_filler();
                return cursor.peek().map_or(Ok(()), |_| Err(origin.problem("this } closes nothing")));
            } else {
                self.entry(cursor, false)?;
                cursor.skip_trailer();
                if !cursor.eat(&['\n', ',', ';', '}']) && cursor.peek().is_some() {
                    return Err(cursor.expected("the end of the line after a value (one with spaces needs quotes)"));
                }
            }
        }
    }

    /// Reads entries into the current scope, up to and including their `}`.
    fn entries(&mut self, cursor: &mut Cursor, opened_at: &Origin) -> Result<(), Problem> {
        loop {
            cursor.skip_filler();
            if cursor.eat(&['}']) {
                return Ok(());
            } else if cursor.peek().is_none() {
                return Err(opened_at.problem("this { is never closed"));
            }
            self.entry(cursor, true)?;
            cursor.skip_trailer();
            if !cursor.eat(&['\n', ',', ';']) && !matches!(cursor.peek(), None | Some('}')) {
                return Err(cursor.expected("',', '}' or the end of the line after a value"));
            }
        }
    }

    fn entry(&mut self, cursor: &mut Cursor, in_braces: bool) -> Result<(), Problem> {
        let origin = cursor.origin();
        let (key, is_include) = cursor.key()?;
        if is_include {
            let name = cursor.include_path()?;
            // nats-server reads even a path that starts with a slash from the including file's directory.
            let path = join(cursor.file.parent().unwrap_or(Path::new("")), Path::new(name.trim_start_matches('/')));
            self.file(path.into(), &origin)?.into_slots().for_each(|slot| self.scope.insert(slot));
            return Ok(());
        }
        cursor.skip_space();
        if cursor.eat(&[':', '=']) && in_braces {
            cursor.skip_space();
        }
        cursor.skip_blanks();
        if matches!(cursor.peek(), None | Some('\n' | ',' | ';' | '}' | ']')) {
            return Err(origin.problem(match self.bare_secret.as_ref() == Some(&origin) {
                true => "a word has no value; a secret with punctuation needs quotes".into(),
                false => format!("{} has no value", quote(key)),
            }));
        }
        let is_bare_secret =
            SECRET_KEYS.iter().any(|secret| secret.eq_ignore_ascii_case(key)) && cursor.is_at_plain_word();
        if is_bare_secret {
            self.bare_secret = Some(origin.clone());
        }
        self.count_expanded(key.len(), cursor)?;
        let bytes_before = self.expanded_bytes;
        let (value, nesting) = self.value(cursor).map_err(|problem| match is_bare_secret {
            true => origin
                .about(key, "this is neither a plain word nor a variable that is set; put a secret in single quotes"),
            false => problem,
        })?;
        let extent = Extent { bytes: self.expanded_bytes - bytes_before, nesting };
        self.scope.insert(Slot { entry: Entry { key: key.into(), value, origin, is_variable: false }, extent });
        Ok(())
    }

    fn value(&mut self, cursor: &mut Cursor) -> Result<Nested, Problem> {
        let value = match cursor.peek() {
            Some('{') => return self.nested(cursor, Self::map),
            Some('[') => return self.nested(cursor, Self::array),
            Some('"') => Value::Text(cursor.double_quoted()?),
            Some('\'') => Value::Text(cursor.verbatim()?.into()),
            Some('(') => Value::Text(cursor.block()?.into()),
            Some(',' | ';' | '}' | ']') => return Err(cursor.expected("a value")),
            _ => match cursor.word()? {
                Word::Value(value) => value,
                Word::Variable(name) => return self.variable(&name, cursor),
            },
        };
        self.count_expanded(VALUE_BYTES + if let Value::Text(text) = &value { text.len() } else { 0 }, cursor)?;
        Ok((Rc::new(value), 0))
    }

    fn nested(
        &mut self,
        cursor: &mut Cursor,
        members: fn(&mut Self, &mut Cursor, &Origin) -> Result<Nested, Problem>,
    ) -> Result<Nested, Problem> {
        self.check_nesting(1, cursor)?;
        self.count_expanded(VALUE_BYTES, cursor)?;
        let opened_at = cursor.origin();
        cursor.eat(&['{', '[']);
        self.nesting += 1;
        let (value, nesting) = members(self, cursor, &opened_at)?;
        self.nesting -= 1;
        Ok((value, nesting + 1))
    }

    fn map(&mut self, cursor: &mut Cursor, opened_at: &Origin) -> Result<Nested, Problem> {
        self.outer_scopes.push(mem::take(&mut self.scope));
        self.entries(cursor, opened_at)?;
        let scope = mem::replace(&mut self.scope, self.outer_scopes.pop().expect("pushed above"));
        let nesting = scope.slots.iter().flatten().map(|slot| slot.extent.nesting).max().unwrap_or(0);
        Ok((Rc::new(Value::Map(scope.into_slots().map(|slot| slot.entry).collect())), nesting))
    }

    fn array(&mut self, cursor: &mut Cursor, opened_at: &Origin) -> Result<Nested, Problem> {
        let (mut members, mut deepest) = (Vec::new(), 0);
        loop {
            cursor.skip_filler();
            if cursor.eat(&[']']) {
                return Ok((Rc::new(Value::Array(members)), deepest));
            } else if cursor.peek().is_none() {
                return Err(opened_at.problem("this [ is never closed"));
            }
            let (member, nesting) = self.value(cursor)?;
            members.push(member);
            deepest = deepest.max(nesting);
            cursor.skip_trailer();
            if !cursor.eat(&['\n', ',']) && !matches!(cursor.peek(), None | Some(']')) {
                return Err(cursor.expected("',', ']' or the end of the line after a value"));
            }
        }
    }

    fn variable(&mut self, name: &str, cursor: &Cursor) -> Result<Nested, Problem> {
        let mut scopes = iter::once(&mut self.scope).chain(self.outer_scopes.iter_mut().rev());
        let Some(slot) = scopes.find_map(|scope| scope.get_mut(name)) else {
            return self.environment(name, cursor.file.clone()).map_err(|cause| cursor.origin().problem(cause));
        };
        slot.entry.is_variable = true;
        let (value, extent) = (slot.entry.value.clone(), slot.extent);
        self.check_nesting(extent.nesting, cursor)?;
        self.count_expanded(extent.bytes, cursor)?;
        Ok((value, extent.nesting))
    }

    /// An environment variable holds one value in the file's own syntax.
    fn environment(&mut self, name: &str, file: Arc<Path>) -> Result<Nested, String> {
        let shown = quote(&format!("${name}"));
        let Some(bytes) = self.source.variable(name) else {
            let hint = if name.starts_with('{') { "; write it without braces" } else { "" };
            return Err(format!("variable {shown} is set neither earlier in this file nor in the environment{hint}"));
        };
        if self.open_variables.iter().any(|open| open == name) {
            return Err(format!("variable {shown} refers to itself"));
        }
        if self.open_variables.len() == CHAIN_MAX {
            return Err(format!("environment variables refer to each other more than {CHAIN_MAX} deep"));
        }
        self.count_input(bytes.len())?;
        let within = |cause| format!("in environment variable {shown}: {cause}");
        let text = Text::decode(bytes.as_bytes()).strict().map_err(|it| within(it.cause.into()))?;
        let mut cursor = Cursor::new(&text, file);
        cursor.skip_space();
        self.open_variables.push(name.into());
        let (result, _) = self.in_isolation(|reader| reader.value(&mut cursor));
        self.open_variables.pop();
        let value = result.map_err(|problem| within(problem.cause))?;
        cursor.skip_blanks();
        cursor.eat(&[',', ';']);
        cursor.skip_filler();
        cursor.peek().map_or(Ok(value), |_| Err(within("expected one value; put quotes inside the variable".into())))
    }

    fn check_nesting(&self, more: usize, cursor: &Cursor) -> Result<(), Problem> {
        if self.nesting + more > NESTING_MAX {
            return Err(cursor.origin().problem(format!("maps and arrays nest more than {NESTING_MAX} deep")));
        }
        Ok(())
    }

    fn count_input(&mut self, bytes: usize) -> Result<(), String> {
        self.input_bytes += bytes;
        if self.input_bytes > INPUT_BYTES_MAX {
            return Err(format!("the configuration is larger than {} MiB", INPUT_BYTES_MAX >> 20));
        }
        Ok(())
    }

    fn count_expanded(&mut self, bytes: usize, cursor: &Cursor) -> Result<(), Problem> {
        self.expanded_bytes += bytes;
        if self.expanded_bytes > EXPANDED_BYTES_MAX {
            let cause = format!("the configuration expands to more than {} MiB", EXPANDED_BYTES_MAX >> 20);
            return Err(cursor.origin().problem(cause));
        }
        Ok(())
    }
}

/// Joins paths and resolves `.` and `..` by name alone, as nats-server does, even across symbolic links.
fn join(directory: &Path, path: &Path) -> PathBuf {
    let mut joined = PathBuf::new();
    for component in directory.components().chain(path.components()) {
        match component {
            Component::CurDir => {}
            Component::ParentDir if joined.file_name().is_some() => _ = joined.pop(),
            _ => joined.push(component),
        }
    }
    joined
}
