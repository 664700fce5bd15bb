//! Reads a scenario from TOML. Every mistake is reported with its file and line; no key is ever ignored.

use std::io;
use std::path::Path;

use toml::de::DeTable;

use super::check::check;
use super::{Scenario, builtin};
use crate::base::text::{Text, line_at, printable};
use crate::tools::bench::BenchError;

const FILE_BYTES_MAX: u64 = 1 << 20;
/// What web pages and word processors put in place of spaces and quotes.
const PASTED_CHARS: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];

/// The built-in scenario of this name, or else the file at this path.
pub fn load(name_or_path: &str) -> Result<Scenario, BenchError> {
    if let Some(scenario) = builtin::find(name_or_path) {
        return Ok(scenario);
    }
    let path = Path::new(name_or_path);
    let shown = printable(name_or_path.as_bytes());
    let text = Text::read(path, FILE_BYTES_MAX).map_err(|error| {
        BenchError::Input(if error.kind() == io::ErrorKind::NotFound {
            format!("{shown}: no such file or built-in scenario; `corelay bench list` names the built-in ones")
        } else {
            format!("{shown}: {error}")
        })
    })?;
    let name = printable(path.file_stem().unwrap_or_default().as_encoded_bytes());
    let text = text.strict().map_err(|error| (error.line, error.cause.to_owned()));
    text.and_then(|text| parse(&name, &text))
        .map_err(|(line, problem)| BenchError::Input(format!("{shown}:{line}: {problem}")))
}

/// The scenario, or a line number and what is wrong there.
pub(super) fn parse(name: &str, text: &str) -> Result<Scenario, (usize, String)> {
    let line = |offset| line_at(text, offset);
    let located = |error: toml::de::Error| {
        let line = line(error.span().map_or(0, |span| span.start));
        let message = error.message().replace("unknown field", "unknown key").replace(char::is_control, " ");
        let pasted = text.lines().nth(line - 1).is_some_and(|text| text.contains(PASTED_CHARS));
        let hint = if pasted { " (the line has a no-break space or a curly quote; retype it)" } else { "" };
        (line, message + hint)
    };
    let table = DeTable::parse(text).map_err(located)?.into_inner();
    if table.is_empty() {
        return Err((1, "the file sets nothing".into()));
    }
    let mut scenario = Scenario { name: name.into(), ..toml::from_str(text).map_err(located)? };
    if let Some(key) = table.keys().find(|key| !scenario.kind.takes(key.get_ref())) {
        let kind = scenario.kind.name();
        return Err((line(key.span().start), format!("`{}` does not apply when kind is \"{kind}\"", key.get_ref())));
    }
    if offset_of(&table, "connections").is_none() {
        scenario.give_each_stream_a_connection();
    }
    check(&scenario).map_err(|problem| {
        (line(offset_of(&table, problem.key).unwrap_or(0)), format!("`{}` {}", problem.key, problem.rule))
    })?;
    Ok(scenario)
}

fn offset_of(table: &DeTable, dotted_key: &str) -> Option<usize> {
    let (first, rest) = dotted_key.split_once('.').unwrap_or((dotted_key, ""));
    let (key, value) = table.iter().find(|(key, _)| key.get_ref() == first)?;
    value.get_ref().as_table().and_then(|inner| offset_of(inner, rest)).or(Some(key.span().start))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::scenario::Arrivals;

    #[test]
    fn a_file_saved_on_windows_reads_as_a_clean_one() {
        let clean = parse("x", "rate = 5\narrivals = \"poisson\"\n").unwrap();
        assert_eq!((clean.rate, clean.arrivals), (Some(5), Arrivals::Poisson));
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("x.toml");
        std::fs::write(&path, "\u{feff}rate = 5\r\narrivals = \"Poisson\"\r\n").unwrap();
        assert_eq!(load(path.to_str().unwrap()).unwrap(), clean);
    }

    #[test]
    fn each_mistake_names_its_line() {
        for (text, line, part) in [
            ("size = 16\nrtae = 5", 2, "unknown key `rtae`"),
            ("\nduration = 5", 2, "not a time with a unit"),
            ("size = 16\n\nsubjects = ", 3, ""),
            ("rate = 5\nsize = 16", 2, "`size` must be from 32 to"),
            ("kind = \"idle\"\nrate = 5", 2, "`rate` does not apply when kind is \"idle\""),
            ("rate = 5\n[background]\nsize = 64\nrate = 0", 4, "`background.rate` must be from 1 to"),
            ("subjects = 5\nliterals = 6", 2, "`literals` must be from 1 to 5, not 6"),
            ("[target]\np99 = 0.5", 2, "not something that this scenario measures"),
            ("[sweep]\nrates = [2, 1]", 2, "each above the last"),
            ("prefix = \"a b\"", 1, "without wildcards or spaces"),
            ("\nrate\u{a0}= 5", 2, "no-break space"),
            ("kind = \"js-consume\"\nduration = \"1s\"", 2, "`duration` does not apply when kind is \"js-consume\""),
            ("kind = \"js-publish\"\nsync_interval = \"never\"", 2, "neither \"always\" nor a time"),
            ("kind = \"js-restart\"\nmessages = 99_000_000", 2, "that fit in `store_max`"),
            ("kind = \"js-publish\"\nstore_max = \"1MiB\"", 2, "must hold 8 times the messages in flight"),
            ("kind = \"js-publish\"\n[target]\nthroughput = 2", 3, "not something that this scenario measures"),
            ("\n[permissions.publish]\nallow = [\"a..b\"]", 2, "`permissions` must list subjects"),
            ("[target]\nkept = 0.5", 2, "not something that this scenario measures"),
            ("size = 64\nsize_max = 32", 2, "`size_max` must be from 64 to"),
            ("\n[headers]\n\"a b\" = \"c\"", 2, "`headers` must have ASCII names"),
            ("[headers]\na = \"b\\r\\nc\"", 1, "cannot have a line break"),
            ("[headers]\nNats-Rollup = \"all\"", 1, "a server acts on Nats- headers"),
            ("queue_members = 3\nslow_workers = 4", 2, "`slow_workers` must be from 0 to 3, not 4"),
            ("kind = \"kv-put\"\nstreams = 4\nconnections = 2", 3, "one for each stream"),
            ("kind = \"js-restart\"\nstorage = \"memory\"", 2, "does not survive a restart"),
            ("kind = \"js-publish\"\nstore_max = \"1MB\"\nrate = 9000", 2, "that a run at this rate may store"),
            ("kind = \"request\"\n[sweep]\nshards = [1, 2]", 3, "needs the kind"),
            ("\nlink = \"gateway\"", 2, "use route or leaf"),
            ("kind = \"js-publish\"\nlink = \"route\"", 2, "`link` does not apply"),
            ("link = \"leaf\"\n[permissions.publish]\ndeny = [\"a\"]", 2, "cannot be set with a leaf link"),
            ("# nothing", 1, "sets nothing"),
        ] {
            let (found, message) = parse("x", text).unwrap_err();
            assert!(found == line && message.contains(part), "{text:?} gave line {found}: {message}");
        }
    }
}
