//! One shard's way from a subject to its matches: L1, then the trie, with L2 for large results.

use std::sync::Arc;

use super::l1::{L1, Place};
use super::l2::{Handle, HeldMatches, Signature};
use super::matches::Matches;
use super::tries::Sublist;
use crate::base::ids::{AccountId, ShardId};
use crate::subject::Walk;

/// Subscribers in a result that an L1 entry holds itself. Larger results go through L2.
const SMALL_MATCHES_MAX: usize = 32;

/// How results were found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ResolverStats {
    pub lookups: u64,
    /// The lookups that L1 could not answer.
    pub walks: u64,
    /// The walks for an entry of L1 whose generation was old.
    pub invalidations: u64,
    /// Large results that L2 had, and those that it did not.
    pub l2_hits: u64,
    pub large_builds: u64,
}

pub struct Resolver {
    l1: L1,
    walker: Walker,
    /// The result of a subject that has no entry.
    uncached: Matches,
}

struct Walker {
    shard: ShardId,
    sublist: Arc<Sublist>,
    walk: Walk,
    held: HeldMatches,
    signature: Signature,
    /// A large result that is not held.
    large: Matches,
    entries_built: usize,
    stats: ResolverStats,
}

/// Where a walk left its result.
enum Found {
    Small,
    Held(Handle),
    Large,
}

impl Resolver {
    pub fn new(shard: ShardId, sublist: Arc<Sublist>) -> Self {
        let l1 = L1::new(sublist.l1_entries);
        let walker = Walker {
            shard,
            sublist,
            walk: Walk::default(),
            held: HeldMatches::new(),
            signature: Signature::default(),
            large: Matches::default(),
            entries_built: 0,
            stats: ResolverStats::default(),
        };
        Self { l1, walker, uncached: Matches::default() }
    }

    #[inline(always)]
    pub fn resolve(&mut self, account: AccountId, subject: &[u8]) -> &Matches {
        self.walker.stats.lookups += 1;
        let index = match self.l1.find_repeated(account, subject) {
            Some(index) => index,
            None => {
                let Some(place) = self.l1.place(account, subject) else { return self.walk(account, subject) };
                if self.l1.is_in_scan() {
                    return self.walk_first(place, account, subject);
                }
                let Some(index) = self.l1.find(place, account, subject) else { return self.walk(account, subject) };
                index
            }
        };
        let entry = self.l1.entry(index);
        let is_current = entry.generation == Some(self.walker.sublist.generations.current(entry.stripe));
        match entry.large {
            None if is_current => &self.l1.entry(index).matches,
            Some(handle) if is_current && self.walker.held.get(handle).is_some() => {
                self.walker.matches(Found::Held(handle), &self.uncached)
            }
            _ => self.refill(index, account, subject),
        }
    }

    /// Resolves a subject that will come once more and never again, which L1 would take for a repeating one.
    pub fn resolve_uncached(&mut self, account: AccountId, subject: &[u8]) -> &Matches {
        self.walker.stats.lookups += 1;
        self.walk(account, subject)
    }

    #[inline(always)]
    fn walk(&mut self, account: AccountId, subject: &[u8]) -> &Matches {
        let found = self.walker.walk(account, subject, &mut self.uncached);
        self.walker.matches(found, &self.uncached)
    }

    /// In a scan, the subject's set has left the CPU's cache and will not hold the subject. The walk hides its fetch.
    #[inline(never)]
    fn walk_first(&mut self, place: Place, account: AccountId, subject: &[u8]) -> &Matches {
        self.l1.prefetch(place);
        let found = self.walker.walk(account, subject, &mut self.uncached);
        self.l1.find(place, account, subject);
        self.walker.matches(found, &self.uncached)
    }

    #[inline(never)]
    fn refill(&mut self, index: usize, account: AccountId, subject: &[u8]) -> &Matches {
        let entry = self.l1.entry_mut(index);
        let generations = &self.walker.sublist.generations;
        entry.stripe = generations.stripe(account, subject);
        let before_walk = Some(generations.current(entry.stripe));
        self.walker.stats.invalidations += u64::from(entry.generation.is_some() && entry.generation != before_walk);
        let found = self.walker.walk(account, subject, &mut entry.matches);
        (entry.generation, entry.large) = match found {
            Found::Small => (before_walk, None),
            Found::Held(handle) => (before_walk, Some(handle)),
            Found::Large => (None, None),
        };
        self.walker.matches(found, &entry.matches)
    }

    /// How many subscribers have been copied into large results since the last call: work that the caller may ration.
    #[inline]
    pub fn take_entries_built(&mut self) -> usize {
        std::mem::take(&mut self.walker.entries_built)
    }

    #[inline(always)]
    pub fn walks(&self) -> u64 {
        self.walker.stats.walks
    }

    pub fn stats(&self) -> ResolverStats {
        self.walker.stats
    }
}

impl Walker {
    #[inline(never)]
    fn walk(&mut self, account: AccountId, subject: &[u8], small: &mut Matches) -> Found {
        self.stats.walks += 1;
        small.clear();
        let found = self.sublist.tries.read(self.shard, |tries| {
            let Some(trie) = tries.by_account.get(account.index()) else { return Found::Small };
            let mut subscribers = 0;
            trie.for_each_match(subject, &mut self.walk, |interest| {
                subscribers += interest.weight();
                if subscribers <= SMALL_MATCHES_MAX {
                    small.add(interest);
                }
            });
            if subscribers <= SMALL_MATCHES_MAX {
                return Found::Small;
            }
            self.signature.clear();
            trie.for_each_match(subject, &mut self.walk, |interest| self.signature.add(interest));
            self.held.find(&self.signature, &self.sublist.l2).map(Found::Held).unwrap_or_else(|| {
                self.large.clear();
                trie.for_each_match(subject, &mut self.walk, |interest| self.large.add(interest));
                Found::Large
            })
        });
        match found {
            Found::Small => small.finish(),
            Found::Held(_) => self.stats.l2_hits += 1,
            Found::Large => {
                self.stats.large_builds += 1;
                self.entries_built += self.large.weight();
                self.large.finish();
                return self.held.offer(&self.signature, &self.large, &self.sublist.l2).map_or(found, Found::Held);
            }
        }
        found
    }

    #[inline(always)]
    fn matches<'a>(&'a self, found: Found, small: &'a Matches) -> &'a Matches {
        match found {
            Found::Small => small,
            Found::Held(handle) => self.held.get(handle).expect("the handle was just checked"),
            Found::Large => &self.large,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{ClientId, ConnAddr, ConnId, SubId};
    use crate::subject::{arbitrary, matches_naively};
    use crate::sublist::{CacheSizes, Target};

    const G: AccountId = AccountId::GLOBAL;

    fn target(slot: u32) -> Target {
        Target { conn: ConnAddr::new(ShardId(0), ConnId(0)), sub: SubId { slot, generation: 0 } }
    }

    fn setup() -> (Arc<Sublist>, [Resolver; 2]) {
        setup_with(CacheSizes::default())
    }

    fn setup_with(sizes: CacheSizes) -> (Arc<Sublist>, [Resolver; 2]) {
        let sublist = Arc::new(Sublist::with_caches(2, sizes));
        (Arc::clone(&sublist), [0, 1].map(|shard| Resolver::new(ShardId(shard), Arc::clone(&sublist))))
    }

    /// Every subscriber with its group's name, which is empty for plain ones.
    fn flatten(matches: &Matches) -> Vec<(Vec<u8>, Target)> {
        let mut all: Vec<_> = matches.plain().iter().map(|&target| (Vec::new(), target)).collect();
        for group in matches.groups() {
            assert!(all.iter().all(|(name, _)| name != group.name), "a group was split");
            all.extend(group.members_from(u32::MAX / 3).map(|member| (group.name.to_vec(), member.target)));
        }
        all.sort();
        all
    }

    #[test]
    fn caches_agree_with_the_naive_matcher_under_churn() {
        for seed in 0..24 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (l1_entries, stripes) = ([16_384, 4, 0, 65_536][seed as usize % 4], [256, 1, 3][seed as usize % 3]);
            let (sublist, mut resolvers) = setup_with(CacheSizes { l1_entries, stripes });
            let mut model: Vec<(AccountId, String, &str, Target)> = Vec::new();
            let filters: Vec<_> =
                (0..rng.usize(2..30)).map(|_| arbitrary::filter(&mut rng)).chain([">".into()]).collect();
            let subjects: Vec<_> = (0..12).map(|_| arbitrary::subject(&mut rng)).collect();
            for step in 0..700 {
                let account = AccountId(u32::from(rng.u8(..5) == 0));
                if rng.u32(..700) > step || model.is_empty() {
                    let (filter, group) = (rng.choice(&filters).unwrap(), rng.choice(["", "", "q", "r"]).unwrap());
                    match group {
                        "" => sublist.subscribe(account, filter.as_bytes(), target(step)),
                        _ => {
                            sublist.join_group(account, filter.as_bytes(), group.as_bytes(), target(step), ClientId(1))
                        }
                    };
                    model.push((account, filter.clone(), group, target(step)));
                } else {
                    let (account, filter, _, target) = model.swap_remove(rng.usize(..model.len()));
                    sublist.unsubscribe(account, filter.as_bytes(), target);
                }
                let subject = rng.choice(&subjects).unwrap().as_bytes();
                let matching =
                    model.iter().filter(|sub| sub.0 == account && matches_naively(sub.1.as_bytes(), subject));
                let mut expected: Vec<_> = matching.map(|sub| (sub.2.as_bytes().to_vec(), sub.3)).collect();
                expected.sort();
                for _ in 0..rng.usize(1..5) {
                    let matches = resolvers[rng.usize(..2)].resolve(account, subject);
                    assert_eq!(flatten(matches), expected, "seed {seed}, step {step}");
                }
            }
        }
    }

    #[test]
    fn hot_subjects_survive_a_scan_and_churn_on_another_stripe() {
        let (sublist, [mut resolver, _]) = setup();
        sublist.subscribe(G, b"orders.*", target(0));
        let hot: Vec<_> = (0..20).map(|n| format!("orders.{n}")).collect();
        let mut walks_for = |subjects: &[String]| {
            let before = resolver.stats().walks;
            subjects.iter().for_each(|subject| _ = resolver.resolve(G, subject.as_bytes()));
            resolver.stats().walks - before
        };
        assert_eq!([walks_for(&hot), walks_for(&hot), walks_for(&hot)], [20, 20, 0]);

        walks_for(&(0..200_000).map(|n| format!("scan.{n}")).collect::<Vec<_>>());
        let stripe = |subject: &str| sublist.generations.stripe(G, subject.as_bytes());
        let inbox = (0..).map(|n| format!("_INBOX{n}.x")).find(|inbox| stripe(inbox) != stripe("orders")).unwrap();
        sublist.subscribe(G, inbox.as_bytes(), target(1));
        assert_eq!([walks_for(&hot), walks_for(&hot)], [1, 0], "only a hit shows that the scan has ended");

        sublist.subscribe(G, b"*.1", target(2));
        assert_eq!(walks_for(&hot), 20);
        assert_eq!((resolver.stats().lookups, resolver.stats().invalidations), (200_000 + 6 * 20, 20));
    }

    #[test]
    fn the_sizes_decide_what_a_hot_subject_costs() {
        // Walks for 64 warm subjects, first as they are and then after a subscription to an inbox.
        let walks = |l1_entries, stripes| {
            let (sublist, [mut resolver, _]) = setup_with(CacheSizes { l1_entries, stripes });
            let mut round = || {
                let before = resolver.stats().walks;
                (0..64).for_each(|n| _ = resolver.resolve(G, format!("orders.{n}").as_bytes()));
                resolver.stats().walks - before
            };
            let warm = [round(), round(), round(), round()][3];
            sublist.subscribe(G, b"_INBOX.x", target(0));
            (warm, round())
        };
        assert_eq!(walks(65_536, 1), (0, 64));
        assert_eq!(walks(0, 256), (64, 64));
        assert!(walks(4, 256).0 >= 60);
    }

    #[test]
    fn long_queue_names_are_not_copied_into_an_entry_for_each_subject() {
        let (sublist, [mut resolver, _]) = setup();
        sublist.join_group(G, b">", &[b'q'; 4000], target(0), ClientId(1));
        let mut place =
            |subject: &[u8]| (0..4).map(|_| resolver.resolve(G, subject).groups().next().unwrap().name.as_ptr()).last();
        assert_eq!(place(b"one"), place(b"other"));
    }

    #[test]
    fn a_large_result_serves_other_subjects_and_other_shards() {
        let (sublist, mut resolvers) = setup();
        (0..1000).for_each(|slot| _ = sublist.join_group(G, b"jobs.*", b"q", target(slot), ClientId(1)));
        for resolver in &mut resolvers {
            for n in 0..100 {
                assert_eq!(resolver.resolve(G, format!("jobs.{n}").as_bytes()).weight(), 1000);
            }
        }
        assert_eq!(resolvers.map(|it| (it.stats().large_builds, it.stats().l2_hits)), [(2, 98), (0, 100)]);
    }
}
