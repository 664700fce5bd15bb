//! Joins imports to exports. Each import that is kept is open to its account, and no message can go round them for ever.

use std::collections::{HashMap, HashSet};

use super::sharing::Sharing;
use crate::config::error::quote;
use crate::config::reader::{Located, Reader};
use crate::config::settings::access::{Account, Export, ExportKind, Import, ResponseType};
use crate::subject::filters_overlap;

/// The place of each account in the list, by its name.
type Indexes = HashMap<String, usize>;

/// Gives each account the exports and imports that stand at its place in `sharing`.
pub fn connect(accounts: &mut [Account], sharing: Vec<Sharing>, has_system_account: bool, reader: &mut Reader) {
    let indexes: Indexes = accounts.iter().map(|account| account.name.clone()).zip(0..).collect();
    let mut imports = Vec::new();
    for (account, sharing) in accounts.iter_mut().zip(sharing) {
        account.exports = merge(sharing.exports, &indexes, has_system_account, reader);
        imports.push(sharing.imports);
    }
    for (importer, imports) in accounts.iter().zip(&mut imports) {
        let mut seen = HashSet::new();
        imports.retain(|Located { value: import, origin }| {
            let name = if import.kind == ExportKind::Stream { &import.subject } else { &import.local_subject };
            let verdict = match indexes.get(&import.account) {
                None => Err("there is no such account"),
                _ if !seen.insert((import.kind == ExportKind::Stream, import.account.clone(), name.clone())) => {
                    Err("it is imported twice")
                }
                Some(&exporter) => import.check_access(&importer.name, &accounts[exporter].exports),
            };
            let about = |cause| origin.about("imports", &format!("{}: {cause}", describe(import)));
            let is_idle = import.account == importer.name && import.rename.is_none();
            match verdict {
                Err(cause) => reader.problems.push(about(cause)),
                Ok(()) if is_idle => reader.warnings.push(about("importing an account's own subject has no effect")),
                Ok(()) => return true,
            }
            false
        });
    }
    if let Some(Located { value: import, origin }) = find_cycle(&imports, &indexes) {
        reader.problems.push(origin.about("imports", &format!("{}: the imports form a cycle", describe(import))));
    }
    for (account, imports) in accounts.iter_mut().zip(imports) {
        account.imports = imports.into_iter().map(|import| import.value).collect();
    }
}

fn describe(import: &Import) -> String {
    let kind = if import.kind == ExportKind::Stream { "stream" } else { "service" };
    format!("{kind} {} of account {}", quote(&import.subject), quote(&import.account))
}

/// Makes one export of those with the same subject, which is private if any of them is.
fn merge(given: Vec<Located<Export>>, indexes: &Indexes, has_system_account: bool, reader: &mut Reader) -> Vec<Export> {
    let (mut exports, mut places) = (Vec::<Export>::new(), HashMap::new());
    for Located { value: export, origin } in given {
        let key = (export.kind == ExportKind::Stream, export.subject.clone());
        let unknown = export.accounts.iter().find(|name| !indexes.contains_key(*name));
        let mut cause = unknown.map(|name| format!("there is no account {}", quote(name)));
        let place = *places.entry(key).or_insert(exports.len());
        match exports.get_mut(place) {
            Some(earlier) => absorb(earlier, export),
            None => exports.push(export),
        }
        let export = &exports[place];
        cause = cause.or(check_latency(export, &exports, has_system_account).err().map(Into::into));
        reader
            .problems
            .extend(cause.map(|cause| origin.about("exports", &format!("{}: {cause}", quote(&export.subject)))));
    }
    exports
}

fn absorb(export: &mut Export, later: Export) {
    export.accounts.extend(later.accounts);
    export.account_token_position = later.account_token_position.or(export.account_token_position);
    if later.response_type != ResponseType::Singleton {
        export.response_type = later.response_type;
    }
    export.response_threshold = later.response_threshold;
    export.latency = later.latency.or(export.latency.take());
    export.allow_trace |= later.allow_trace;
}

fn check_latency(export: &Export, exports: &[Export], has_system_account: bool) -> Result<(), &'static str> {
    let Some(latency) = &export.latency else { return Ok(()) };
    if !has_system_account {
        Err("latency needs a system account")
    } else if export.response_type != ResponseType::Singleton {
        Err("latency needs the response type singleton")
    } else if exports.iter().any(|other| other.kind == ExportKind::Service && other.covers(&latency.subject)) {
        Err("the subject for latency cannot be an exported service")
    } else {
        Ok(())
    }
}

/// An import on a cycle, where each leads to those of its exporter whose local subjects meet its remote one.
fn find_cycle<'a>(imports: &'a [Vec<Located<Import>>], indexes: &Indexes) -> Option<&'a Located<Import>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Never,
        OnThePath,
        Done,
    }
    let mut visits: Vec<Vec<Visit>> = imports.iter().map(|list| vec![Visit::Never; list.len()]).collect();
    let all = imports.iter().enumerate().flat_map(|(account, list)| (0..list.len()).map(move |index| (account, index)));
    for (account, index) in all {
        // Each step is an import, and how many of its exporter's have been tried.
        let mut path = Vec::from_iter((visits[account][index] == Visit::Never).then_some((account, index, 0)));
        while let Some((account, index, tried)) = path.pop() {
            let import = &imports[account][index].value;
            let exporter = indexes[&import.account];
            visits[account][index] = Visit::OnThePath;
            let next = (tried..imports[exporter].len()).find(|&next| {
                let onward = &imports[exporter][next].value;
                visits[exporter][next] != Visit::Done
                    && onward.kind == import.kind
                    && filters_overlap(onward.local_subject.as_bytes(), import.subject.as_bytes())
            });
            match next {
                Some(next) if visits[exporter][next] == Visit::OnThePath => return Some(&imports[account][index]),
                Some(next) => path.extend([(account, index, next + 1), (exporter, next, 0)]),
                None => visits[account][index] = Visit::Done,
            }
        }
    }
    None
}
