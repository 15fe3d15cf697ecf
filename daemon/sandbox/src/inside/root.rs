//! Builds the new root from a plan's entries and moves into it.
//!
//! Agents control names in their workdirs, and another session's agent may be running in a folder
//! above this one. So every path is opened once, with links refused, and mounted by descriptor.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};

use crate::error::{Failure, Layer};
use crate::plan::{Access, Entry, Stage, What};
use crate::sys::{self, Reach};

const NO_SUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const INERT: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// Where the files and folders that cover others are kept, in the new root.
const COVERS: &str = "/.cavvy/covers";

pub(super) fn enter(entries: &[Entry]) -> Result<(), Failure> {
    let mut root = Root::new().map_err(Layer::Namespaces.failed("create a new root"))?;
    for Entry { at, what } in entries {
        let layer = match what {
            What::Proc => Layer::Proc,
            What::Overlay { .. } => Layer::Overlay,
            _ => Layer::Root,
        };
        root.add(at, what).map_err(layer.failed(format_args!("mount {}", at.display())))?;
    }
    root.pivot().map_err(Layer::Root.failed("move into the new root"))
}

struct Root {
    top: OwnedFd,
    /// The file systems that were made here. Nothing is ever created on any other.
    own: Vec<u64>,
    /// Mounts that stay writable only until everything below them has a mount point.
    sealed_last: Vec<OwnedFd>,
    covers: usize,
}

#[derive(Clone, Copy)]
enum Node {
    Folder,
    File,
}

impl Root {
    fn new() -> io::Result<Self> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let top = filesystem("tmpfs", &[("mode", "755")], INERT)?;
        // Absolute paths go on resolving in the old root, underneath, until the pivot.
        attach(&top, &fs::open("/", HANDLE, Mode::empty())?)?;
        Ok(Self { own: vec![fs::fstat(&top)?.st_dev], top, sealed_last: Vec::new(), covers: 0 })
    }

    fn add(&mut self, at: &Path, what: &What) -> io::Result<()> {
        match what {
            What::Bind { source, access } => {
                self.place(&copy(&on_host(source)?, flags(*access))?, at)
            }
            What::Overlay { source, stage, access } => {
                self.place(&overlay(source, stage, flags(*access))?, at)
            }
            // A device is still writable through a read-only mount, but its mode and owner,
            // which belong to the host, are not.
            What::Device => self.place(&copy(&on_host(at)?, NO_SUID | READ_ONLY)?, at),
            What::Scratch { bytes } => {
                let options = [("mode", "755"), ("size", &bytes.to_string()), ("nr_inodes", "1m")];
                let scratch = filesystem("tmpfs", &options, INERT)?;
                self.own.push(fs::fstat(&scratch)?.st_dev);
                self.place(&scratch, at)
            }
            What::Proc => self.place(
                &filesystem("proc", &[], INERT | READ_ONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC)?,
                at,
            ),
            What::Terminals => {
                let options = [("ptmxmode", "666"), ("mode", "620"), ("max", "128")];
                self.place(
                    &filesystem("devpts", &options, NO_SUID | MountAttrFlags::MOUNT_ATTR_NOEXEC)?,
                    at,
                )
            }
            What::File { content } => self.create(at)?.write_all(content.as_bytes()),
            What::Link { to } => {
                let (parent, name) = self.own_parent(at)?;
                Ok(fs::symlinkat(to, parent, name)?)
            }
            What::Pin => self.open(at).and_then(|here| attach(&copy(&here, INERT)?, &here)),
            What::Freeze => {
                self.open(at).and_then(|here| attach(&copy(&here, INERT | READ_ONLY)?, &here))
            }
            What::Mask { content } => self.cover(&self.open(at)?, content),
        }
    }

    fn cover(&mut self, target: &OwnedFd, content: &str) -> io::Result<()> {
        self.covers += 1;
        let path = Path::new(COVERS).join(self.covers.to_string());
        let node = node_of(target)?;
        if let Node::File = node {
            self.create(&path)?.write_all(content.as_bytes())?;
        }
        let cover = copy(&self.ensure(&path, node)?, INERT)?;
        attach(&cover, target)?;
        self.sealed_last.push(cover);
        Ok(())
    }

    fn place(&self, tree: &OwnedFd, at: &Path) -> io::Result<()> {
        attach(tree, &self.ensure(at, node_of(tree)?)?)
    }

    fn open(&self, at: &Path) -> io::Result<OwnedFd> {
        let relative = Path::new(".").join(at.strip_prefix("/").map_err(io::Error::other)?);
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        Ok(fs::openat2(&self.top, relative, HANDLE, Mode::empty(), resolve)?)
    }

    fn ensure(&self, at: &Path, node: Node) -> io::Result<OwnedFd> {
        match self.open(at) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => return found,
        }
        match node {
            Node::File => drop(self.create(at)?),
            Node::Folder => {
                let (parent, name) = self.own_parent(at)?;
                fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))?;
            }
        }
        self.open(at)
    }

    fn create(&self, at: &Path) -> io::Result<File> {
        let (parent, name) = self.own_parent(at)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(parent, name, flags, Mode::from_raw_mode(0o644))?.into())
    }

    fn own_parent<'a>(&self, at: &'a Path) -> io::Result<(OwnedFd, &'a std::ffi::OsStr)> {
        let (parent, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = self.ensure(parent, Node::Folder)?;
        if !self.own.contains(&fs::fstat(&parent)?.st_dev) {
            return Err(io::Error::other(
                "its mount point would have to be created in a folder of the host",
            ));
        }
        Ok((parent, name))
    }

    fn pivot(self) -> io::Result<()> {
        for mount in self.sealed_last.iter().chain([&self.top]) {
            sys::restrict_mount(mount.as_fd(), READ_ONLY, Reach::One)?;
        }
        rustix::process::fchdir(&self.top)?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

fn flags(access: Access) -> MountAttrFlags {
    match access {
        Access::ReadOnly => INERT | READ_ONLY,
        Access::Writable => INERT,
    }
}

fn overlay(lower: &Path, stage: &Stage, flags: MountAttrFlags) -> io::Result<OwnedFd> {
    // Naming the layers by descriptor also keeps a `:` or a `,` in a path from being interpreted.
    let layers = [on_host(lower)?, on_host(&stage.upper)?, on_host(&stage.work)?];
    let [lower, upper, work] =
        layers.each_ref().map(|fd| format!("/proc/self/fd/{}", fd.as_raw_fd()));
    // Without `volatile`, unmounting syncs the whole file system that holds the stage.
    let options = [
        ("lowerdir", &*lower),
        ("upperdir", &upper),
        ("workdir", &work),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    filesystem("overlay", &options, flags)
}

fn on_host(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

fn node_of(fd: &OwnedFd) -> io::Result<Node> {
    let folder = FileType::from_raw_mode(fs::fstat(fd)?.st_mode) == FileType::Directory;
    Ok(if folder { Node::Folder } else { Node::File })
}

/// A detached copy of the tree at `source`, with `flags` on every mount in it.
fn copy(source: &OwnedFd, flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(source, "", how)?;
    sys::restrict_mount(tree.as_fd(), flags, Reach::Recursive)?;
    Ok(tree)
}

fn filesystem(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match *value {
            "" => mount::fsconfig_set_flag(&context, *key)?,
            value => mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

fn attach(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", target, "", flags)?)
}
