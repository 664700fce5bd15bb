//! One shard's way from a subject to its matches: L1 and the cache of siblings, then the trie, with L2 for large results.

use std::sync::Arc;

use super::l1::L1;
use super::l2::{Handle, HeldMatches, Signature};
use super::matches::Matches;
use super::siblings::{self, Lookup, Siblings, TOKENS_MAX};
use super::tries::Sublist;
use crate::base::ids::{AccountId, ShardId};
use crate::subject::Walk;

/// Subscribers in a result that an L1 entry holds itself. Larger results go through L2.
const SMALL_MATCHES_MAX: usize = 32;

/// How results were found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ResolverStats {
    pub lookups: u64,
    /// The lookups that no cache of the shard could answer.
    pub walks: u64,
    /// The walks for an entry of L1 whose generation was old.
    pub invalidations: u64,
    /// Large results that L2 had, and those that it did not.
    pub l2_hits: u64,
    pub large_builds: u64,
}

pub struct Resolver {
    l1: L1,
    siblings: Siblings,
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
        let (l1, siblings) = (L1::new(sublist.l1_entries), Siblings::new(sublist.l1_entries > 0));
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
        Self { l1, siblings, walker, uncached: Matches::default() }
    }

    #[inline(always)]
    pub fn resolve(&mut self, account: AccountId, subject: &[u8]) -> &Matches {
        self.walker.stats.lookups += 1;
        let are_siblings_first = self.siblings.is_asked_first();
        if are_siblings_first && let Some(index) = self.find_sibling(account, subject) {
            return &self.siblings.entry(index).matches;
        }
        let Some(index) = self.l1.find(account, subject) else {
            if !are_siblings_first && let Some(index) = self.find_sibling(account, subject) {
                return &self.siblings.entry(index).matches;
            }
            return self.walk(account, subject);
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

    /// The entry that has the matches of the subject's siblings, if those are the subject's too.
    #[inline(never)]
    fn find_sibling(&mut self, account: AccountId, subject: &[u8]) -> Option<usize> {
        match self.siblings.find(account, subject, &self.walker.sublist.generations) {
            Lookup::Hit(index) => Some(index),
            Lookup::Miss => None,
            Lookup::Unfilled(index) => {
                let found = self.walker.walk(account, subject, &mut self.siblings.entry_mut(index).matches);
                let is_small = matches!(found, Found::Small);
                self.siblings.settle(index, is_small);
                is_small.then_some(index)
            }
            Lookup::Earned => {
                let (Walker { shard, sublist, walk, .. }, (parent, _)) = (&mut self.walker, siblings::split(subject)?);
                self.siblings.admit((account, parent), &sublist.generations, |found| {
                    sublist.tries.read(*shard, |tries| {
                        let trie = tries.by_account.get(account.index());
                        trie.is_none_or(|trie| trie.for_each_token_after(parent, TOKENS_MAX, walk, found))
                    })
                });
                None
            }
        }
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
    use crate::subject::{arbitrary, is_valid_filter, matches_naively};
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
        let hot: Vec<_> = (0..20).map(|n| format!("orders.{n}.x")).collect();
        let mut walks_for = |subjects: &[String]| {
            let before = resolver.stats().walks;
            subjects.iter().for_each(|subject| _ = resolver.resolve(G, subject.as_bytes()));
            resolver.stats().walks - before
        };
        assert_eq!([walks_for(&hot), walks_for(&hot), walks_for(&hot)], [20, 20, 0]);

        walks_for(&(0..200_000).map(|n| format!("scan.{n}.x")).collect::<Vec<_>>());
        let stripe = |subject: &str| sublist.generations.stripe(G, subject.as_bytes());
        let inbox = (0..).map(|n| format!("_INBOX{n}.x")).find(|inbox| stripe(inbox) != stripe("orders")).unwrap();
        sublist.subscribe(G, inbox.as_bytes(), target(1));
        assert_eq!(walks_for(&hot), 0);

        sublist.subscribe(G, b"*.1.x", target(2));
        assert_eq!(walks_for(&hot), 20);
        assert_eq!((resolver.stats().lookups, resolver.stats().invalidations), (200_000 + 5 * 20, 20));
    }

    #[test]
    fn siblings_share_one_entry_and_agree_with_the_naive_matcher_under_churn() {
        for seed in 0..40 {
            let (mut rng, (sublist, [mut resolver, _])) = (fastrand::Rng::with_seed(seed), setup());
            let parents = [(); 3].map(|()| arbitrary::subject(&mut rng));
            let mut filters = Vec::new();
            for step in 0..12 {
                if step % 4 == 3 {
                    let (filter, target): (String, _) = filters.swap_remove(rng.usize(..filters.len()));
                    sublist.unsubscribe(G, filter.as_bytes(), target);
                } else {
                    let start = arbitrary::filter(&mut rng).replace('>', "*");
                    let start = if rng.bool() { &start } else { &parents[step as usize % 3] };
                    let end = rng.choice(["*", ">", "7", "8", "7.x", "*.x"]).unwrap();
                    let filter = Some(format!("{start}.{end}")).filter(|it| is_valid_filter(it.as_bytes()));
                    filters.push((filter.unwrap_or(">".into()), target(step)));
                    sublist.subscribe(G, filters.last().unwrap().0.as_bytes(), target(step));
                }
                for (parent, number) in parents.iter().flat_map(|it| (0..90).map(move |number| (it, number))) {
                    let token =
                        if number % 10 < 8 { format!("{step}-{number}") } else { (number % 10 - 1).to_string() };
                    let subject = format!("{parent}.{token}");
                    let matching = filters.iter().filter(|(it, _)| matches_naively(it.as_bytes(), subject.as_bytes()));
                    let mut expected: Vec<_> = matching.map(|&(_, target)| (Vec::new(), target)).collect();
                    expected.sort();
                    assert_eq!(flatten(resolver.resolve(G, subject.as_bytes())), expected, "seed {seed}: {subject}");
                }
            }
        }
    }

    #[test]
    fn a_scan_of_siblings_walks_only_for_those_that_a_filter_names() {
        let (sublist, [mut resolver, _]) = setup();
        sublist.subscribe(G, b"orders.*.*", target(0));
        sublist.subscribe(G, b"*.eu.5000", target(1));
        let weights = (0..10_000).map(|n| resolver.resolve(G, format!("orders.eu.{n}").as_bytes()).weight());
        assert_eq!(weights.sum::<usize>(), 10_001);
        assert!(resolver.stats().walks < 200, "{:?}", resolver.stats());
    }

    #[test]
    fn the_sizes_decide_what_a_hot_subject_costs() {
        // Walks for 64 warm subjects, first as they are and then after a subscription to an inbox.
        let walks = |l1_entries, stripes| {
            let (sublist, [mut resolver, _]) = setup_with(CacheSizes { l1_entries, stripes });
            let mut round = || {
                let before = resolver.stats().walks;
                (0..64).for_each(|n| _ = resolver.resolve(G, format!("orders.{n}.x").as_bytes()));
                resolver.stats().walks - before
            };
            let warm = [round(), round(), round()][2];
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
        // Each shard walks once more, to learn that the result is too large for an entry of siblings.
        assert_eq!(resolvers.map(|it| (it.stats().large_builds, it.stats().l2_hits)), [(2, 99), (0, 101)]);
    }
}
