//! Subject mappings, at the top of a file or in an account.

use std::collections::{HashMap, HashSet};

use crate::config::error::quote;
use crate::config::reader::{Block, Outcome, Reader, block, key};
use crate::config::settings::access::{Destination, Mapping};
use crate::config::units;
use crate::config::value::{Entry, Value};
use crate::subject::Transform;

#[derive(Default)]
pub struct Weighted {
    subject: String,
    percent: Option<u8>,
    cluster: Option<String>,
}

#[rustfmt::skip]
pub static DESTINATION: Block<Weighted> = block("mappings", &[
    key(&["destination", "dest"], |w, v| v.text().map(|subject| w.subject = subject.into())),
    key(&["weight"], |w, v| v.percent(0).map(|percent| w.percent = Some(percent))),
    key(&["cluster"], |w, v| v.name().map(|name| w.cluster = name)),
]);

/// Keeps the order of the file, in which the first source that matches a subject is the one that maps it.
pub fn read(reader: &mut Reader, mappings: &mut Vec<Mapping>, entry: &Entry) -> Outcome {
    let mut earlier: HashMap<String, usize> = mappings.iter().map(|known| known.source.clone()).zip(0..).collect();
    reader.each_entry(entry, |reader, entry| {
        let source = units::filter(&entry.key)?;
        let mut given = Vec::new();
        let mut add = |reader: &mut Reader, member: &Entry| reader.read(&DESTINATION, member).map(|to| given.push(to));
        match &*entry.value {
            Value::Map(_) => add(reader, entry)?,
            Value::Array(_) => reader.each_member(entry, add)?,
            value => given.push(Weighted { subject: value.text()?.into(), percent: Some(100), cluster: None }),
        }
        let mapping = Mapping { destinations: destinations(&source, given)?, source };
        match earlier.remove(&mapping.source) {
            Some(index) => mappings[index] = mapping,
            None => mappings.push(mapping),
        }
        Ok(())
    })
}

fn destinations(source: &str, given: Vec<Weighted>) -> Result<Vec<Destination>, String> {
    let (mut destinations, mut seen, mut totals) = (Vec::new(), HashSet::new(), HashMap::new());
    for Weighted { subject, percent, cluster } in given {
        let refusal = |cause: &str| format!("destination {}: {cause}", quote(&subject));
        let transform = Transform::new(source, &subject).map_err(|error| refusal(&error.to_string()))?;
        let percent = percent.ok_or_else(|| refusal("it needs a weight"))?;
        let total = totals.entry(cluster.clone()).or_insert(0);
        *total += percent;
        if *total > 100 {
            return Err("the weights add up to more than 100".into());
        } else if !seen.insert(subject.clone()) {
            return Err(refusal("it is listed twice"));
        }
        destinations.push(Destination { subject, transform, weight_percent: percent, cluster });
    }
    Ok(destinations)
}

/// Keeps the destinations that are for `cluster`, or those that are for no cluster if it has none.
pub fn keep_for_cluster(mapping: &mut Mapping, cluster: Option<&str>) {
    let Mapping { source, destinations } = mapping;
    let scope = cluster.filter(|_| destinations.iter().any(|to| to.cluster.as_deref() == cluster));
    destinations.retain_mut(|to| {
        let applies = to.cluster.as_deref() == scope;
        if !applies {
            to.weight_percent = 0;
        }
        // A source among the destinations drops what is left over, whichever cluster it is for.
        applies || to.subject == *source
    });
}
