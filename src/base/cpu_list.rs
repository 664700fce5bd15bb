//! Lists of CPUs, written as `taskset -c` takes them: `0-3,8`.

/// The size of the kernel interface's CPU set. No list is longer.
pub const CPUS_MAX: usize = 1024;

/// Appends the CPUs in `text`, in the order written. The error is the end of a sentence about `text`.
pub fn extend(cpus: &mut Vec<usize>, text: &str) -> Result<(), String> {
    let number = |text: &str| text.trim().parse().ok();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range: Option<(usize, usize)> = number(first).zip(number(last)).filter(|(first, last)| first <= last);
        let (first, last) = range.ok_or("is not a list of CPUs like 0-3,8")?;
        if last - first >= CPUS_MAX.saturating_sub(cpus.len()) {
            return Err(format!("lists more than {CPUS_MAX} CPUs"));
        }
        cpus.extend(first..=last);
    }
    Ok(())
}

pub fn format(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_order_and_are_bounded() {
        let mut cpus = Vec::new();
        extend(&mut cpus, "8, 0-2").unwrap();
        assert_eq!((format(&cpus), cpus), ("8,0-2".into(), vec![8, 0, 1, 2]));
        for text in ["", "1,", "3-1", "-1", "a", "0-18446744073709551615", "0-1023,0"] {
            assert!(extend(&mut Vec::new(), text).is_err(), "{text}");
        }
    }
}
