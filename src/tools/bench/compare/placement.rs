//! Which CPUs the server and the generator get.

use crate::tools::bench::BenchError;
use crate::tools::bench::host::Cpus;

pub struct Placement {
    pub server: Cpus,
    pub generator: Cpus,
}

/// The CPUs of one run.
#[derive(Debug, Clone, PartialEq)]
pub struct RunCpus {
    pub server: Cpus,
    pub generator: Cpus,
    pub shared: bool,
}

impl Placement {
    /// A side that was given no CPUs gets one that the other does not have, if there is any.
    pub fn choose(server: Option<&Cpus>, generator: Option<&Cpus>) -> Result<Self, BenchError> {
        server.map_or(Ok(()), |cpus| cpus.check_allowed("--server-cpus"))?;
        generator.map_or(Ok(()), |cpus| cpus.check_allowed("--generator-cpus"))?;
        let allowed = Cpus::allowed()?;
        let apart_from = |taken: Option<&Cpus>| taken.and_then(|cpus| allowed.without(cpus)).unwrap_or(allowed.clone());
        let server = server.cloned().unwrap_or_else(|| apart_from(generator).one(0));
        let generator = generator.cloned().unwrap_or_else(|| apart_from(Some(&server)).last());
        Ok(Self { server, generator })
    }

    /// A load that asks for more shards than the server has CPUs borrows the generator's, and both then share them all.
    pub fn assign(&self, shards: Option<usize>) -> Result<RunCpus, BenchError> {
        let (all, shards) = (self.server.followed_by(&self.generator), shards.unwrap_or(self.server.count()));
        let server = all.first(shards).ok_or_else(|| {
            BenchError::TooLarge(format!(
                "{shards} shards or more need more than the {} CPUs in --server-cpus and --generator-cpus",
                all.count()
            ))
        })?;
        let shared = server.overlaps(&self.generator);
        Ok(RunCpus { server, generator: if shared { all } else { self.generator.clone() }, shared })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_take_the_servers_cpus_first() {
        let cpus = |text: &str| text.parse::<Cpus>().unwrap();
        let placement = Placement { server: cpus("0-1"), generator: cpus("7") };
        let assigned =
            |server, generator, shared| Some(RunCpus { server: cpus(server), generator: cpus(generator), shared });
        assert_eq!(placement.assign(None).ok(), assigned("0-1", "7", false));
        assert_eq!(placement.assign(Some(1)).ok(), assigned("0", "7", false));
        assert_eq!(placement.assign(Some(3)).ok(), assigned("0-1,7", "0-1,7", true));
        assert!(placement.assign(Some(4)).is_err());
    }
}
