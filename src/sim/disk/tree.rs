//! A filesystem's files and directories. A copy shares every file that neither side then changes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::Loss;
use super::file::File;

const BLOCK_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inode(u32);

const ROOT: Inode = Inode(0);

/// Names that come or go as one.
type Edit = Vec<(String, Option<Inode>)>;

#[derive(Clone, Default)]
pub struct Directory {
    pub names: BTreeMap<String, Inode>,
    synced_names: BTreeMap<String, Inode>,
    unsynced: Vec<Edit>,
}

fn apply(names: &mut BTreeMap<String, Inode>, edit: &Edit) {
    for (name, inode) in edit {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl Directory {
    pub fn edit(&mut self, edit: Edit) {
        apply(&mut self.names, &edit);
        self.unsynced.push(edit);
    }

    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|edit| apply(&mut self.synced_names, &edit));
    }

    fn cut_power(&mut self, loss: &mut Loss<'_>) {
        self.unsynced.retain(|_| !loss.strikes());
        self.sync();
        self.names.clone_from(&self.synced_names);
    }

    /// All that it names, or may name after a power cut.
    fn reach(&self) -> impl Iterator<Item = Inode> {
        self.synced_names.values().copied().chain(self.unsynced.iter().flatten().filter_map(|(_, inode)| *inode))
    }
}

#[derive(Clone)]
pub struct Tree {
    files: BTreeMap<Inode, Arc<File>>,
    directories: BTreeMap<Inode, Arc<Directory>>,
    last_inode: Inode,
}

fn not_found() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOENT)
}

impl Tree {
    pub fn new() -> Self {
        Self { files: BTreeMap::new(), directories: [(ROOT, Arc::default())].into(), last_inode: ROOT }
    }

    pub fn find(&self, path: &Path) -> io::Result<Inode> {
        path.iter().try_fold(ROOT, |inode, name| {
            self.directory(inode)?.names.get(&*name.to_string_lossy()).copied().ok_or_else(not_found)
        })
    }

    pub fn directory(&self, inode: Inode) -> io::Result<&Directory> {
        self.directories.get(&inode).map(|it| &**it).ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTDIR))
    }

    pub fn directory_mut(&mut self, path: &Path) -> io::Result<&mut Directory> {
        let inode = self.find(path)?;
        self.directories.get_mut(&inode).map(Arc::make_mut).ok_or_else(not_found)
    }

    pub fn file(&self, inode: Inode) -> &File {
        &self.files[&inode]
    }

    pub fn file_mut(&mut self, inode: Inode) -> &mut File {
        Arc::make_mut(self.files.get_mut(&inode).expect("it is a file"))
    }

    /// Gives a path's name to an inode, or takes it away.
    pub fn link(&mut self, path: &Path, inode: Option<Inode>) -> io::Result<()> {
        self.directory_mut(parent_of(path))?.edit(vec![(name_of(path), inode)]);
        Ok(())
    }

    pub fn add(&mut self, path: &Path, is_directory: bool) -> io::Result<Inode> {
        self.last_inode.0 += 1;
        self.link(path, Some(self.last_inode))?;
        if is_directory {
            self.directories.insert(self.last_inode, Arc::default());
        } else {
            self.files.insert(self.last_inode, Arc::default());
        }
        Ok(self.last_inode)
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(parent_of(from), parent_of(to), "only renames within a directory are simulated");
        let edit = vec![(name_of(from), None), (name_of(to), Some(self.find(from)?))];
        self.directory_mut(parent_of(from))?.edit(edit);
        Ok(())
    }

    /// The files that have names, with the last part of each.
    pub fn named_files(&self) -> Vec<(&str, Inode)> {
        let (mut files, mut directories) = (Vec::new(), vec![&self.directories[&ROOT]]);
        while let Some(directory) = directories.pop() {
            for (name, inode) in &directory.names {
                match self.directories.get(inode) {
                    Some(inner) => directories.push(inner),
                    None => files.push((name.as_str(), *inode)),
                }
            }
        }
        files
    }

    pub fn used_bytes(&self) -> usize {
        self.named_files().into_iter().map(|(_, inode)| room_for(self.file(inode).len)).sum()
    }

    /// Drops what no crash could give a name again.
    pub fn collect_garbage(&mut self) {
        let (mut files, mut directories, mut unvisited) = (BTreeMap::new(), BTreeMap::new(), vec![ROOT]);
        while let Some(inode) = unvisited.pop() {
            files.extend(self.files.remove_entry(&inode));
            if let Some(directory) = self.directories.remove(&inode) {
                unvisited.extend(directory.reach());
                directories.insert(inode, directory);
            }
        }
        (self.files, self.directories) = (files, directories);
    }

    pub fn holds(&mut self, bytes: &[u8]) -> bool {
        self.collect_garbage();
        self.files.values().any(|file| file.holds(bytes))
    }

    pub fn cut_power(&mut self, loss: &mut Loss<'_>) {
        for directory in self.directories.values_mut().filter(|directory| !directory.unsynced.is_empty()) {
            Arc::make_mut(directory).cut_power(loss);
        }
        self.files.values_mut().filter(|file| !file.is_synced()).for_each(|file| Arc::make_mut(file).cut_power(loss));
    }
}

pub fn room_for(len: usize) -> usize {
    len.next_multiple_of(BLOCK_BYTES)
}

fn parent_of(path: &Path) -> &Path {
    path.parent().expect("it is not the root")
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
