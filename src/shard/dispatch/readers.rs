//! Tells a stream whether a delivery would reach anybody, and whether they have room for it, in whichever accounts
//! they are.

use smallvec::SmallVec;

use super::Dispatcher;
use super::responses::RequestId;
use crate::base::ids::{AccountId, ConnAddr};
use crate::jetstream::{Audience, Reach};
use crate::rings::{Envelope, Port};
use crate::shard::conn::connections::Connections;
use crate::sublist::{ImportTarget, Matches, Resolver, Target};

/// How far a chain of services is followed back.
const STAND_INS_MAX: usize = 16;

pub struct Readers<'a> {
    pub resolver: &'a mut Resolver,
    pub connections: &'a Connections,
    pub port: &'a Port,
    /// Room for a subject in another account.
    pub scratch: &'a mut Vec<u8>,
}

/// What one account's subscribers say of a delivery. Among several accounts, the last in this order decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Nobody,
    OthersBusy,
    OthersReady,
    ReaderReady,
    MustWait,
}

/// The reader sets the pace, or one member of a queue group. Somebody who merely overhears has no say once frozen.
#[inline]
fn judge(matches: &Matches, reader: ConnAddr, connections: &Connections, port: &Port) -> Verdict {
    let is_busy = |target: &Target| connections.is_backlogged(target.conn) || port.is_backed_up(target.conn.shard());
    let mut others = Verdict::Nobody;
    for target in matches.plain().iter().filter(|target| !target.sub.is_import()) {
        others = others.max(match (target.conn == reader, is_busy(target)) {
            _ if connections.shared.rings.is_congested(target.conn) => return Verdict::MustWait,
            (true, true) => return Verdict::MustWait,
            (true, false) => Verdict::ReaderReady,
            (false, true) => Verdict::OthersBusy,
            (false, false) => Verdict::OthersReady,
        });
    }
    if others == Verdict::ReaderReady || matches.group_count() == 0 {
        others
    } else if matches.groups().any(|group| group.members_from(0).any(|member| !is_busy(&member.target))) {
        Verdict::OthersReady
    } else {
        Verdict::OthersBusy
    }
}

impl Audience for Readers<'_> {
    #[inline]
    fn reach(&mut self, account: AccountId, subject: &[u8], reader: ConnAddr) -> Reach {
        let matches = self.resolver.resolve(account, subject);
        let mut verdict = judge(matches, reader, self.connections, self.port);
        if matches.plain().last().is_some_and(|last| last.sub.is_service()) {
            let import_targets = matches.plain().iter().filter(|target| target.sub.is_import());
            for import_target in import_targets.map(|target| ImportTarget::of(target.sub)).collect::<SmallVec<[_; 8]>>()
            {
                verdict = verdict.max(self.judge_beyond(import_target, subject, reader));
            }
        }
        match verdict {
            Verdict::Nobody => Reach::Nobody,
            Verdict::OthersBusy | Verdict::MustWait => Reach::Busy,
            Verdict::OthersReady | Verdict::ReaderReady => Reach::Ready,
        }
    }
}

impl Readers<'_> {
    fn judge_beyond(&mut self, import_target: ImportTarget, subject: &[u8], reader: ConnAddr) -> Verdict {
        let ImportTarget::Import(id) = import_target else {
            let is_busy = self.connections.is_backlogged(reader) || self.port.is_backed_up(reader.shard());
            return if is_busy { Verdict::MustWait } else { Verdict::ReaderReady };
        };
        let Some(import) = self.connections.settings.policy.imports.get(id) else { return Verdict::Nobody };
        self.scratch.clear();
        import.rename.apply(subject, &mut fastrand::Rng::with_seed(0), self.scratch);
        let matches = self.resolver.resolve(import.to, self.scratch);
        match judge(matches, reader, self.connections, self.port) {
            // A service may lead on to another.
            Verdict::Nobody if import.service.is_some() && !matches.plain().is_empty() => Verdict::OthersReady,
            verdict => verdict,
        }
    }
}

impl Dispatcher {
    /// Where the answers to a request end up, if its reply subject stands in for one that this shard remembers.
    pub fn true_inbox(
        &mut self,
        Envelope { message, origin, .. }: &Envelope<'_>,
    ) -> Option<(AccountId, SmallVec<[u8; 48]>)> {
        let prefix = self.connections.settings.policy.response_prefix.as_bytes();
        let mut follow = |account, reply: &[u8]| {
            let request_id = RequestId::read(reply.strip_prefix(prefix)?)
                .filter(|request_id| request_id.shard == self.connections.id)?;
            let request = self.requests.find(self.connections.now, request_id, account)?;
            Some((request.account, request.reply.clone()))
        };
        let first = follow(origin.account, message.reply());
        std::iter::successors(first, |(account, reply)| follow(*account, reply)).take(STAND_INS_MAX).last()
    }
}
