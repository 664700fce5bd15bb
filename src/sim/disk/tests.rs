//! A disk that lost less than it may would let every crash test pass.

use std::collections::BTreeSet;
use std::path::Path;

use fastrand::Rng;

use super::{Image, SimDisk};
use crate::store::{Disk, DiskFile};

/// What `look` finds after each of many power cuts.
fn outcomes<T: Ord>(disk: &SimDisk, look: impl Fn(&SimDisk) -> T) -> Vec<T> {
    let after_cut = |seed| {
        let mut image = disk.device().now.clone();
        image.cut_power(&mut Rng::with_seed(seed));
        look(&SimDisk::new(image, 0))
    };
    (0..300).map(after_cut).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The first byte of each sector.
fn sectors(disk: &SimDisk) -> Vec<u8> {
    disk.open(Path::new("a")).unwrap().read_vec(0, 4096).unwrap().into_iter().step_by(512).collect()
}

fn disk_with_two_sectors_of_ones() -> (SimDisk, Box<dyn DiskFile>) {
    let disk = SimDisk::new(Image::blank(), 1);
    let file = disk.create(Path::new("a")).unwrap();
    file.write(0, &[1; 1024]).and_then(|()| file.sync()).and_then(|()| disk.sync_dir(Path::new(""))).unwrap();
    (disk, file)
}

#[test]
fn unsynced_sectors_and_lengths_are_lost_independently_and_may_take_their_whole_page() {
    let (disk, file) = disk_with_two_sectors_of_ones();
    file.write(512, &[2; 1024]).unwrap();
    let spoilt: [&[u8]; 2] = [&[0, 0], &[0, 0, 0]];
    let torn: [&[u8]; 6] = [&[1, 1], &[1, 1, 0], &[1, 1, 2], &[1, 2], &[1, 2, 0], &[1, 2, 2]];
    assert_eq!(outcomes(&disk, sectors), [&spoilt[..], &torn].concat());
    file.sync().unwrap();
    assert_eq!(outcomes(&disk, sectors), [[1, 2, 2]]);
}

#[test]
fn unsynced_names_are_lost_independently() {
    let (disk, _) = disk_with_two_sectors_of_ones();
    disk.create(Path::new("b")).and_then(|_| disk.rename(Path::new("a"), Path::new("c"))).unwrap();
    assert_eq!(outcomes(&disk, |disk| disk.list(Path::new("")).unwrap().concat()), ["a", "ab", "bc", "c"]);
}

#[test]
fn what_a_sync_failed_to_write_is_readable_but_lost_unless_it_is_written_again() {
    let (disk, file) = disk_with_two_sectors_of_ones();
    file.write(0, &[2; 1024]).unwrap();
    disk.device().failure_in = Some(0);
    assert!(file.sync().is_err() && file.sync().is_ok());
    assert_eq!(sectors(&disk), [2, 2]);
    assert!(outcomes(&disk, sectors).iter().all(|sectors| *sectors != [2, 2]));
    file.write(0, &[2; 1024]).and_then(|()| file.sync()).unwrap();
    assert_eq!(outcomes(&disk, sectors), [[2, 2]]);
}

#[test]
fn a_full_disk_takes_only_what_was_allocated() {
    let (disk, file) = disk_with_two_sectors_of_ones();
    file.allocate(8192).unwrap();
    disk.device().now.fill(0);
    file.write(0, &[2; 8192]).unwrap();
    assert_eq!(file.write(8192, &[2]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    disk.device().now.free();
    file.write(8192, &[2]).unwrap();
}
