//! Reads the `.creds` file of a leaf node's remote. No error repeats what the file holds.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::config::settings::access::Secret;
use crate::config::source::Source;

/// A JWT may be 1 MiB long.
const FILE_BYTES_MAX: usize = 2 << 20;
const SEED_BYTES: usize = 58;

/// Gives the user's JWT and seed.
pub fn read(Secret(path): &Secret, source: &dyn Source) -> Result<(Secret, Secret), String> {
    if path.contains('\n') || user_seed(path).is_ok() {
        return Err("credentials takes the name of a file, and not its contents".into());
    }
    let path = expand(path, source);
    let bytes = source.file(&path, FILE_BYTES_MAX).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    let is_marker = |line: &str| line.starts_with("---") && line.ends_with("---");
    let is_value = |line: &str| !line.is_empty() && !is_marker(line) && !line.contains(char::is_whitespace);
    let mut values = lines.windows(3).filter(|it| is_marker(it[0]) && is_value(it[1]) && is_marker(it[2]));
    match (values.next(), values.next().and_then(|it| user_seed(it[1]).ok())) {
        (Some(jwt), Some(seed)) => Ok((Secret(jwt[1].into()), seed)),
        _ => Err(format!("{path:?} does not hold a user's JWT and seed")),
    }
}

pub fn user_seed(text: &str) -> Result<Secret, String> {
    let is_valid = text.len() == SEED_BYTES && text.starts_with("SU") && nkeys::KeyPair::from_seed(text).is_ok();
    if is_valid { Ok(Secret(text.into())) } else { Err("this is not a user's seed, which starts with SU".into()) }
}

/// Replaces a leading `~`, `$NAME` and `${NAME}`. A variable that is not set is empty.
fn expand(path: &str, source: &dyn Source) -> PathBuf {
    let variable = |name: &str| source.variable(name).unwrap_or_default();
    let (mut expanded, mut rest) = path.strip_prefix('~').map_or((OsString::new(), path), |it| (variable("HOME"), it));
    while let Some((before, after)) = rest.split_once('$') {
        let name_end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len());
        let braced = after.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let (name, after) = braced.unwrap_or(after.split_at(name_end));
        expanded.push(before);
        expanded.push(if name.is_empty() { "$".into() } else { variable(name) });
        rest = after;
    }
    expanded.push(rest);
    expanded.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Memory;

    #[test]
    fn the_jwt_and_the_seed_stand_between_markers() {
        let seed = nkeys::KeyPair::new_user().seed().unwrap();
        let file = |seed: &str| {
            format!(
                "---BEGIN JWT---\r\na.b.c\r\n---END---\r\n\r\n*** Keep it safe\n---BEGIN SEED---\n{seed}\n---END---"
            )
        };
        let source = Memory::default().with_file("good", file(&seed)).with_file("bad", file("SU7777"));
        let read = |path: &str| read(&Secret(path.into()), &source);
        assert_eq!(read("good"), Ok((Secret("a.b.c".into()), Secret(seed.clone()))));
        assert_eq!(read("bad").unwrap_err(), "\"bad\" does not hold a user's JWT and seed");
        assert!(read("missing").unwrap_err().starts_with("cannot read \"missing\""));
        assert!(!read(&file(&seed)).unwrap_err().contains(&seed));
    }

    #[test]
    fn a_path_may_name_the_home_directory_and_variables() {
        let source = Memory::default().with_variable("HOME", "/h").with_variable("A", "x");
        assert_eq!(expand("~/$A/${A}y/$B$", &source), PathBuf::from("/h/x/xy/$"));
    }
}
