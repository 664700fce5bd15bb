//! Imports, which are the only ways by which a message can leave its account.
//!
//! Each import is an entry in the trie of the account that messages leave. It keeps its id for as long as it joins the
//! same subjects of the same accounts. An id is never reused, so matches that were cached before a change mean the same
//! after it, or nothing.

use std::time::Duration;

use super::mappings::Rename;
use crate::base::ids::{AccountId, ImportId};
use crate::config::{self, ExportKind, ResponseType, SampledReports};
use crate::subject::Transform;

const RESPONSE_THRESHOLD: Duration = Duration::from_secs(120);

pub struct Import {
    /// The subjects that the import takes, in the account that messages leave.
    pub filter: String,
    /// The account that messages enter.
    pub to: AccountId,
    pub rename: Rename,
    /// `None` for a stream import.
    pub service: Option<ServiceImport>,
    pub allows_trace: bool,
}

pub struct ServiceImport {
    pub id: ImportId,
    /// A small number that no other import in force has, for indexing an array. A later import may reuse it.
    pub index: usize,
    pub export: ExportId,
    pub response_type: ResponseType,
    pub response_threshold: Duration,
    pub latency: Option<SampledReports>,
    /// The service is told all about the requester, and not only its account.
    pub shares: bool,
}

/// Is the same for all the imports of one export.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExportId {
    pub exporter: AccountId,
    /// The export's place in the exporter's list. The system account's built-in services count down from the top.
    pub place: u32,
}

/// What makes an import between two given accounts the same one after a change.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ImportKey {
    /// The account that messages leave, and the filter there.
    pub from: AccountId,
    pub filter: String,
    pub filter_there: String,
    pub is_service: bool,
}

/// An import that has no numbers yet.
pub(super) struct Candidate {
    pub key: ImportKey,
    import: Import,
}

impl Candidate {
    /// `exports` are the exporter's, and must allow the import.
    pub fn configured(
        import: &config::Import,
        exports: &[config::Export],
        importer: AccountId,
        exporter: AccountId,
    ) -> Self {
        let rename = import.rename.clone().map_or(Rename::Same, Rename::Transform);
        let (here, there) = ((importer, import.local_subject.clone()), (exporter, import.subject.clone()));
        let is_service = import.kind == ExportKind::Service;
        let ((from, filter), (to, filter_there)) = if is_service { (here, there) } else { (there, here) };
        let covering = exports
            .iter()
            .zip(0..)
            .filter(|(export, _)| is_service && export.kind == ExportKind::Service && export.covers(&import.subject));
        let export = covering.min_by_key(|(export, _)| export.subject != import.subject);
        let service = export.map(|(export, place)| ServiceImport {
            response_type: export.response_type,
            response_threshold: export.response_threshold.unwrap_or(RESPONSE_THRESHOLD),
            latency: export.latency.clone(),
            ..ServiceImport::unnumbered(ExportId { exporter, place }, import.share)
        });
        let allows_trace = export.map_or(import.allow_trace, |(export, _)| export.allow_trace);
        Self {
            key: ImportKey { from, filter: filter.clone(), filter_there, is_service },
            import: Import { filter, to, rename, service, allows_trace },
        }
    }

    /// The requests that every account may make to the system account about itself.
    pub fn from_system(name: &str, importer: AccountId, system: AccountId) -> impl Iterator<Item = Self> {
        let services = [
            ("$SYS.REQ.ACCOUNT.PING.CONNZ", format!("$SYS.REQ.ACCOUNT.{name}.CONNZ"), false),
            ("$SYS.REQ.SERVER.PING.CONNZ", format!("$SYS.REQ.ACCOUNT.{name}.CONNZ"), false),
            ("$SYS.REQ.ACCOUNT.PING.STATZ", format!("$SYS.REQ.ACCOUNT.{name}.STATZ"), false),
            ("$SYS.REQ.USER.INFO", format!("$SYS.REQ.USER.{name}.INFO"), true),
        ];
        // Any other name would not come through as itself in a subject.
        let is_one_token = !name.contains(|c: char| c == '.' || c.is_whitespace());
        let services = services.into_iter().filter(move |_| is_one_token && importer != system);
        services.zip(0..).map(move |((subject, filter_there, shares), number)| {
            let rename = Rename::Prefix { old_len: subject.len(), new: filter_there.as_bytes().into() };
            let mut service =
                ServiceImport::unnumbered(ExportId { exporter: system, place: u32::MAX - number }, shares);
            // Every server of a cluster answers a ping.
            if subject.contains(".PING.") {
                service.response_type = ResponseType::Stream;
            }
            Self {
                key: ImportKey { from: importer, filter: subject.into(), filter_there, is_service: true },
                import: Import {
                    filter: subject.into(),
                    to: system,
                    rename,
                    service: Some(service),
                    allows_trace: false,
                },
            }
        })
    }

    pub fn transform(&self) -> Option<&Transform> {
        if let Rename::Transform(transform) = &self.import.rename { Some(transform) } else { None }
    }

    pub fn numbered(mut self, id: ImportId, index: usize) -> Import {
        if let Some(service) = &mut self.import.service {
            service.id = id;
            service.index = index;
        }
        self.import
    }
}

impl ServiceImport {
    fn unnumbered(export: ExportId, shares: bool) -> Self {
        let (response_type, response_threshold) = (ResponseType::Singleton, RESPONSE_THRESHOLD);
        Self { id: ImportId(0), index: 0, export, response_type, response_threshold, latency: None, shares }
    }
}
