//! An account's exports and imports, each judged by itself. `import_checks` judges them together.

use std::time::Duration;

use crate::config::error::quote;
use crate::config::reader::{Block, Located, Outcome, Reader, block, key, nest};
use crate::config::settings::access::{Export, ExportKind, Import, ResponseType, SampledReports};
use crate::config::units;
use crate::config::value::{Entry, Value};
use crate::subject::{Transform, TransformError, is_valid_literal};

/// Exports, or imports, of one account. Checking them takes time that grows with the product of the two.
const LIST_MAX: usize = 100_000;

#[derive(Default)]
pub struct Sharing {
    pub exports: Vec<Located<Export>>,
    pub imports: Vec<Located<Import>>,
}

pub fn exports(reader: &mut Reader, entry: &Entry) -> Outcome<Vec<Located<Export>>> {
    list(reader, entry, |reader, member| reader.read(&EXPORT, member)?.finish(reader, member))
}

pub fn imports(reader: &mut Reader, entry: &Entry) -> Outcome<Vec<Located<Import>>> {
    list(reader, entry, |reader, member| reader.read(&IMPORT, member)?.finish(reader))
}

fn list<T>(
    reader: &mut Reader,
    entry: &Entry,
    read: fn(&mut Reader, &Entry) -> Outcome<Option<T>>,
) -> Outcome<Vec<Located<T>>> {
    if entry.value.array()?.len() > LIST_MAX {
        return Err(format!("an account has {LIST_MAX} at most").into());
    }
    let mut list = Vec::new();
    reader.each_member(entry, |reader, member| {
        match read(reader, member)? {
            Some(item) => list.push(member.place(item)),
            None => reader.warn(member, "an entry with neither a stream nor a service has no effect"),
        }
        Ok(())
    })?;
    Ok(list)
}

fn either<T>(stream: Option<T>, service: Option<T>) -> Outcome<Option<(ExportKind, T)>> {
    match (stream, service) {
        (Some(_), Some(_)) => Err("an entry is a stream or a service, not both".into()),
        (Some(stream), None) => Ok(Some((ExportKind::Stream, stream))),
        (None, service) => Ok(service.map(|service| (ExportKind::Service, service))),
    }
}

#[derive(Default)]
pub struct ExportDraft {
    stream: Option<String>,
    service: Option<String>,
    accounts: Option<Vec<String>>,
    account_token_position: usize,
    response_type: Option<ResponseType>,
    response_threshold: Option<Duration>,
    latency: Option<SampledReports>,
    allow_trace: Option<bool>,
}

#[rustfmt::skip]
pub static EXPORT: Block<ExportDraft> = block("exports", &[
    key(&["stream"], |d, v| units::filter(v.text()?).map(|subject| d.stream = Some(subject))),
    key(&["service"], |d, v| units::filter(v.text()?).map(|subject| d.service = Some(subject))),
    key(&["accounts"], |d, v| v.array_of_texts().map(|names| d.accounts = Some(names))),
    key(&["account_token_position"], |d, v| v.count().map(|position| d.account_token_position = position)),
    key(&["response_type", "response"], response_type),
    key(&["response_threshold", "threshold", "response_max_time", "response_time"], |d, v| {
        v.duration_with_unit().map(|time| d.response_threshold = Some(time))
    }),
    nest(&["latency"], |r, d, e| {
        d.latency = Some(sampled(r, &LATENCY, e)?.ok_or("it needs a subject")?);
        Ok(())
    }),
    key(&["allow_trace"], |d, v| v.boolean().map(|on| d.allow_trace = Some(on))),
]);

fn response_type(draft: &mut ExportDraft, value: &Value) -> Result<(), String> {
    use ResponseType::{Chunked, Singleton, Stream};
    let types =
        [("singleton", Singleton), ("single", Singleton), ("stream", Stream), ("chunked", Chunked), ("chunk", Chunked)];
    value.choice(&types).map(|kind| draft.response_type = Some(kind))
}

#[rustfmt::skip]
pub static LATENCY: Block<SampledReports> = block("latency", &[
    key(&["subject"], |s, v| units::literal(v.text()?).map(|subject| s.subject = subject)),
    key(&["sampling"], |s, v| {
        s.percent = v.choice(&[("headers", 0)]).or_else(|_| v.percent(1))?;
        Ok(())
    }),
]);

/// A subject, or a block that may lack one.
pub fn sampled(reader: &mut Reader, block: &Block<SampledReports>, entry: &Entry) -> Outcome<Option<SampledReports>> {
    let mut sampled = SampledReports { subject: String::new(), percent: 100 };
    match &*entry.value {
        Value::Text(text) => sampled.subject = units::literal(text)?,
        _ => reader.fill(block, &mut sampled, entry)?,
    }
    Ok((!sampled.subject.is_empty()).then_some(sampled))
}

impl ExportDraft {
    fn finish(self, reader: &mut Reader, entry: &Entry) -> Outcome<Option<Export>> {
        let Some((kind, subject)) = either(self.stream, self.service)? else { return Ok(None) };
        let for_services = [
            ("response_type", self.response_type.is_some()),
            ("response_threshold", self.response_threshold.is_some()),
            ("latency", self.latency.is_some()),
            ("allow_trace", self.allow_trace.is_some()),
        ];
        if let Some((key, _)) = for_services.iter().find(|(_, is_given)| *is_given && kind == ExportKind::Stream) {
            return Err(format!("{key} is for a service, and {} is a stream", quote(&subject)).into());
        }
        let position = self.account_token_position;
        if position > 0 && subject.split('.').nth(position - 1) != Some("*") {
            return Err(format!("account_token_position: token {position} of {} is not a *", quote(&subject)).into());
        } else if position == 0 && self.accounts.as_ref().is_some_and(Vec::is_empty) {
            reader.warn(entry, "as in nats-server, an empty list of accounts lets every account import it");
        }
        Ok(Some(Export {
            kind,
            subject,
            accounts: self.accounts.unwrap_or_default(),
            account_token_position: (position > 0).then_some(position),
            response_type: self.response_type.unwrap_or_default(),
            response_threshold: self.response_threshold.filter(|time| !time.is_zero()),
            latency: self.latency,
            allow_trace: self.allow_trace.unwrap_or(false),
        }))
    }
}

#[derive(Default)]
pub struct ImportDraft {
    stream: Option<Remote>,
    service: Option<Remote>,
    prefix: Option<String>,
    to: Option<String>,
    share: bool,
    allow_trace: Option<bool>,
}

#[derive(Default)]
pub struct Remote {
    account: String,
    subject: String,
}

#[rustfmt::skip]
pub static IMPORT: Block<ImportDraft> = block("imports", &[
    nest(&["stream"], |r, d, e| remote(r, e).map(|remote| d.stream = Some(remote))),
    nest(&["service"], |r, d, e| remote(r, e).map(|remote| d.service = Some(remote))),
    key(&["prefix"], |d, v| v.name().map(|prefix| d.prefix = prefix)),
    key(&["to"], |d, v| v.name().map(|to| d.to = to)),
    key(&["share"], |d, v| v.boolean().map(|on| d.share = on)),
    key(&["allow_trace"], |d, v| v.boolean().map(|on| d.allow_trace = Some(on))),
]);

#[rustfmt::skip]
pub static REMOTE: Block<Remote> = block("stream, service", &[
    key(&["account"], |remote, v| v.text().map(|name| remote.account = name.into())),
    key(&["subject"], |remote, v| units::filter(v.text()?).map(|subject| remote.subject = subject)),
]);

fn remote(reader: &mut Reader, entry: &Entry) -> Outcome<Remote> {
    let remote = reader.read(&REMOTE, entry)?;
    if remote.account.is_empty() || remote.subject.is_empty() {
        return Err("it needs an account and a subject".into());
    }
    Ok(remote)
}

impl ImportDraft {
    fn finish(self, reader: &mut Reader) -> Outcome<Option<Import>> {
        let Some((kind, Remote { account, subject })) = either(self.stream, self.service)? else { return Ok(None) };
        let to = match (kind, self.prefix, self.to) {
            (ExportKind::Service, ..) if self.allow_trace.is_some() => {
                return Err("allow_trace goes on a service's export, not on its import".into());
            }
            (ExportKind::Stream, Some(_), Some(_)) => return Err("an entry has a prefix or a to, not both".into()),
            (ExportKind::Stream, Some(prefix), None) => {
                let prefix = units::literal(prefix.strip_suffix('.').unwrap_or(&prefix));
                format!("{}.{subject}", prefix.map_err(|cause| format!("prefix: {cause}"))?)
            }
            (_, prefix, to) => {
                reader.idle.extend(prefix.map(|_| "imports.prefix on a service".into()));
                to.unwrap_or_else(|| subject.clone())
            }
        };
        if self.share && kind == ExportKind::Stream {
            reader.idle.insert("imports.share on a stream".into());
        }
        let (local_subject, rename) = renaming(kind, &subject, &to)
            .map_err(|error| format!("cannot rename {} to {}: {error}", quote(&subject), quote(&to)))?;
        let (share, allow_trace) = (self.share && kind == ExportKind::Service, self.allow_trace.unwrap_or(false));
        Ok(Some(Import { kind, account, subject, local_subject, rename, share, allow_trace }))
    }
}

/// The importer's filter, and what becomes of a subject that crosses over.
fn renaming(kind: ExportKind, subject: &str, to: &str) -> Result<(String, Option<Transform>), TransformError> {
    if to == subject {
        Ok((to.into(), None))
    } else if is_valid_literal(subject.as_bytes()) {
        let local = units::filter(to).map_err(|_| TransformError::Subject)?;
        Ok((local, Some(Transform::constant(if kind == ExportKind::Stream { to } else { subject }))))
    } else {
        let inward = Transform::strict(subject, to)?;
        let local = inward.destination_filter();
        Ok((local, Some(if kind == ExportKind::Stream { inward } else { inward.reverse(subject)? })))
    }
}
