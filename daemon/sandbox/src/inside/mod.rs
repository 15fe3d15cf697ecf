//! The helper: a freshly executed, single-threaded process that builds the sandbox around
//! itself and then becomes its init. Its standard input is the socket to the daemon.

mod bpf;
mod broker;
mod freezer;
mod init;
mod landlock;
mod landlock_init;
mod processes;
mod root;
mod seccomp;
mod terminals;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;

use nix::sys::signal::{SigSet, Signal};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{
    CapabilitiesSecureBits, CapabilitySet, CapabilitySets, LinkNameSpaceType,
    move_into_link_name_space,
};

pub(crate) use self::broker::THREADS as BROKER_THREADS;
use self::broker::memory::ProcessMemory;
use self::broker::workdir::Workdir;
use self::broker::{DaemonSockets, Mode};
use self::freezer::Freezer;
use self::root::NewRoot;
pub(crate) use self::root::open_beneath;
use crate::Isolation;
use crate::channel::{self, Reply, Request};
use crate::error::{Failure, Layer};
use crate::layout::HOSTNAME;
use crate::plan::{Plan, RootStep};
use crate::sys::{self, Forked};

/// The `argv[0]` that selects the helper.
pub(crate) const NAME: &str = "cavvy-init";

/// The argument that makes it do without namespaces.
pub(crate) const WITHOUT_NAMESPACES: &str = "landlock";

/// The argument that makes it only cover files in a running sandbox.
pub(crate) const COVER: &str = "cover";

/// The usual soft limit. The daemon raises its own, and `select` breaks above this.
const OPEN_FILES: u64 = 1024;
/// When the machine runs out of memory, the kernel should pick a sandbox and not the daemon.
const OOM_SCORE: &str = "500";

/// If this process was started as a sandbox's helper, acts as one and never returns.
pub fn serve_if_helper() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        // An error here means that the daemon has gone, so there is no one to tell. The exit of
        // init makes the kernel kill every process in the sandbox.
        std::process::exit(i32::from(serve(io::stdin().as_fd()).is_err()));
    }
}

fn serve(daemon: BorrowedFd<'_>) -> io::Result<()> {
    sys::close_inherited_descriptors()?;
    sys::reset_signals();
    let mode = std::env::args_os().nth(1).unwrap_or_default();
    if mode == WITHOUT_NAMESPACES {
        name_process();
        return landlock_init::serve(daemon);
    } else if mode == COVER {
        return init::send_answer(daemon, cover(daemon).map(|()| None));
    }
    // These read as `nobody` in the new namespace until it has a map.
    let ids = (rustix::process::geteuid(), rustix::process::getegid());
    match sys::fork_into_namespaces().map_err(Layer::Namespaces.failed("create namespaces")) {
        Ok(Forked::Init) => {}
        Ok(Forked::Original(pid, pidfd)) => {
            return channel::send(daemon, &Reply::Forked(pid), &[pidfd.as_fd()]);
        }
        Err(failure) => return channel::send(daemon, &Reply::Unbuilt(failure), &[]),
    }
    let prepared = prepare(ids);
    let (Request::MountBase { base, ahead }, _) = channel::receive(daemon)? else {
        return Err(io::Error::other("the first request was not a base"));
    };
    let begun = prepared.and_then(|()| NewRoot::with_base(&base, ahead));
    let (root, memory) = match begun.and_then(|root| Ok((root, root::writable_procfs()?))) {
        Ok((root, procfs)) => {
            channel::send(daemon, &Reply::Done, &[]).map(|()| (root, ProcessMemory(procfs)))?
        }
        Err(failure) => return channel::send(daemon, &Reply::Unbuilt(failure), &[]),
    };
    drop(base);
    let (Request::Build { plan, nproc }, mut cgroup) = channel::receive(daemon)? else {
        return Err(io::Error::other("the second request was not a plan"));
    };
    let sockets = DaemonSockets::take(&mut cgroup, &plan.workdir_views);
    match build(root, memory, plan, nproc, sockets) {
        Ok(listener) => {
            channel::send(daemon, &Reply::Done, listener.as_ref().map(AsFd::as_fd).as_slice())?
        }
        Err(failure) => return channel::send(daemon, &Reply::Unbuilt(failure), &[]),
    }
    init::serve(daemon, Freezer::of(cgroup))
}

/// Its one request is the covers, with the sandbox's user and mount namespaces.
fn cover(daemon: BorrowedFd<'_>) -> io::Result<()> {
    let (covers, namespaces): (Vec<RootStep>, _) = channel::receive(daemon)?;
    let [user, mounts] = <[OwnedFd; 2]>::try_from(namespaces).map_err(|_| Errno::BADF)?;
    move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
    move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
    NewRoot::cover_again(&covers)
}

/// The steps that need no plan, which may come minutes later.
fn prepare((uid, gid): (Uid, Gid)) -> Result<(), Failure> {
    name_process();
    map_ids(uid, gid).map_err(Layer::Namespaces.failed("map the user into its namespace"))?;
    network().map_err(Layer::Namespaces.failed("set up loopback"))
}

/// These two are no protection. The second fails where the score is higher already.
fn name_process() {
    let _ = rustix::thread::set_name(c"cavvy-spare");
    let _ = std::fs::write("/proc/self/oom_score_adj", OOM_SCORE);
}

fn build(
    root: NewRoot,
    memory: ProcessMemory,
    plan: Plan,
    nproc: Option<u64>,
    sockets: DaemonSockets,
) -> Result<Option<TcpListener>, Failure> {
    let listener = plan.listen.map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listener = listener.transpose().map_err(Layer::Namespaces.failed("listen on loopback"))?;
    root.enter(&plan.entries)?;
    // Where Yama is strict, the broker needs this to read a call's arguments.
    drop_privileges(nproc, CapabilitySet::SYS_PTRACE)
        .map_err(Layer::Privileges.failed("drop privileges"))?;
    // Landlock forbids mount changes, so it has to come after the last mount.
    landlock::restrict(&plan.readable, &plan.writable, memory.0.as_fd())?;
    if !plan.workdir_views.is_empty() || !yama_forbids_tracing() {
        start_broker(&plan, memory, sockets)
            .map_err(Layer::Supervisor.failed("supervise system calls"))?;
    }
    keep_capabilities(CapabilitySet::empty())
        .map_err(Layer::Privileges.failed("drop privileges"))?;
    seccomp::restrict(plan.setgid)?;
    Ok(listener)
}

/// The broker then cannot read a call's arguments, and so fails every call.
fn yama_forbids_tracing() -> bool {
    std::fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.starts_with(b"3"))
}

/// Starts the broker's threads, and then puts this one under its filter.
fn start_broker(plan: &Plan, memory: ProcessMemory, daemon: DaemonSockets) -> io::Result<()> {
    let workdir = Workdir::open(&plan.workdir_views, daemon.writes)?;
    let ((hand_over, listener), (report, started)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
    // Threads inherit this mask, and the signal is for init's own loop.
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    std::thread::Builder::new().spawn(move || match sys::unshare_umask() {
        Ok(()) => {
            let Ok(listener) = listener.recv() else { return };
            let report = |started| drop(report.send(started));
            broker::serve(listener, workdir, Mode::Namespaces(memory), daemon.refusals, report);
        }
        failed => drop(report.send(failed)),
    })?;
    drop(hand_over.send(broker::filter::apply(Isolation::Namespaces)?));
    started.recv().map_err(io::Error::other)?
}

fn map_ids(uid: Uid, gid: Gid) -> io::Result<()> {
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
    std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))
}

fn network() -> io::Result<()> {
    nix::unistd::sethostname(HOSTNAME)?;
    sys::raise_loopback(
        socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?.as_fd(),
    )
}

fn empty_bounding_set() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // This is one past the last capability that the kernel knows.
            Err(Errno::INVAL) if bit > 0 => break,
            other => other?,
        }
    }
    rustix::thread::set_capabilities_secure_bits(
        CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
    )
}

fn keep_capabilities(kept: CapabilitySet) -> rustix::io::Result<()> {
    let inheritable = CapabilitySet::empty();
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable };
    rustix::thread::set_capabilities(None, sets)
}

fn drop_privileges(nproc: Option<u64>, kept: CapabilitySet) -> io::Result<()> {
    use rustix::{process, thread};

    thread::set_name(c"cavvy-init")?;
    // With no controlling terminal, there is none to inject input into.
    process::setsid()?;
    // A core dump would be handed to a program of the host's.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let files = process::getrlimit(Resource::Nofile);
    let current = Some(files.current.unwrap_or(OPEN_FILES).min(OPEN_FILES));
    process::setrlimit(Resource::Nofile, Rlimit { current, ..files })?;
    if let Some(nproc) = nproc {
        // The kernel counts a user's processes for each user namespace.
        let most = Some(process::getrlimit(Resource::Nproc).maximum.unwrap_or(nproc).min(nproc));
        process::setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?;
    }
    // Only an init without a user namespace can lack this. `no_new_privs` is then what keeps an
    // `exec` from bringing capabilities back.
    if process::getpid().is_init()
        || thread::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP)
    {
        empty_bounding_set()?;
    }
    keep_capabilities(kept)?;
    thread::set_no_new_privs(true)?;
    // The agent has init's uid. This keeps it from init's threads, memory and descriptors, and from
    // those of a child of init until that has executed its program.
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
