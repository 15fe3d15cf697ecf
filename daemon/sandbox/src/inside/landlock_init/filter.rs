//! A further seccomp filter, for what namespaces and mounts would have covered and Landlock does
//! not. The others still hold, and any filter's refusal comes before the broker sees a call.

use libc::{BPF_JEQ, BPF_JSET, c_long, sock_filter};

use crate::inside::bpf::{ALLOW, OPENS, REFUSE, argument, fail, give, load, mask, test, when};

/// System V's objects and POSIX queues are shared with all of the user's processes.
const IPC: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

/// These work on any process of the user's. The first argument names it, and 0 is the caller.
const ON_A_PROCESS: &[c_long] = &[
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];
/// The same by the second argument, if the first has this value. Others mean a group or a user.
const PRIORITIES: [(c_long, u32); 2] = [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, 1)];

/// With TCP Fast Open these connect. The number is that of the argument with the flags.
const SENDS: [(c_long, u32); 3] =
    [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];

/// Socket options that would take a socket's key away, or lead its packets off the loopback.
const OPTIONS: [(i32, i32); 7] = [
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG),
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG_EXT),
    (libc::IPPROTO_TCP, libc::TCP_ULP),
    (libc::IPPROTO_IP, libc::IP_OPTIONS),
    (libc::IPPROTO_IP, libc::IP_UNICAST_IF),
    (libc::SOL_SOCKET, libc::SO_BINDTODEVICE),
    (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX),
];

/// File systems have many requests that change a file which is open only for reading. These
/// others do not: `FICLONE`, `FICLONERANGE`, `FS_IOC_GETFLAGS` and `FS_IOC_FIEMAP`.
const FILE_IOCTLS: [u32; 4] = [0x4004_9409, 0x4020_940d, 0x8008_6601, 0xc020_660b];
/// The type of the requests to terminals, and of those that any descriptor takes.
const PLAIN_IOCTLS: u32 = 0x5400;

pub(super) fn program() -> Vec<sock_filter> {
    let mut program = vec![load(0)];
    let mut on = |calls: &[c_long], body: &[sock_filter]| {
        program.extend(calls.iter().flat_map(|&call| when(BPF_JEQ, call as u32, body)));
    };
    on(IPC, &[give(fail(libc::ENOSYS))]);

    let own = |index| [test(index, BPF_JEQ, 0, &[give(ALLOW)]), vec![give(REFUSE)]].concat();
    on(ON_A_PROCESS, &own(0));
    for (call, process) in PRIORITIES {
        on(&[call], &[test(0, BPF_JEQ, process, &own(1)), vec![give(REFUSE)]].concat());
    }
    let unless = |index, bits| [test(index, BPF_JSET, bits, &[give(REFUSE)]), vec![give(ALLOW)]];
    for (call, flags) in SENDS {
        on(&[call], &unless(flags, libc::MSG_FASTOPEN as u32).concat());
    }
    // This mode asks for neither reading nor writing, so Landlock lets it open any file or device.
    let neither = libc::O_ACCMODE as u32;
    for &(call, flags) in OPENS {
        let refuse = when(BPF_JEQ, neither, &[give(REFUSE)]);
        on(&[call], &[vec![argument(flags), mask(neither)], refuse, vec![give(ALLOW)]].concat());
    }
    // A lease makes everyone else's `open` of the file wait.
    let lease = test(1, BPF_JEQ, libc::F_SETLEASE as u32, &[give(REFUSE)]);
    on(&[libc::SYS_fcntl], &[lease, vec![give(ALLOW)]].concat());

    let options = OPTIONS.iter().flat_map(|&(level, name)| {
        test(1, BPF_JEQ, level as u32, &test(2, BPF_JEQ, name as u32, &[give(REFUSE)]))
    });
    on(&[libc::SYS_setsockopt], &options.chain([give(ALLOW)]).collect::<Vec<_>>());

    // One of a pair of datagram sockets can send to any path.
    let mut pairs = vec![argument(1), mask(0xf)];
    for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
        pairs.extend(when(BPF_JEQ, kind as u32, &[give(ALLOW)]));
    }
    on(&[libc::SYS_socketpair], &[pairs, vec![give(REFUSE)]].concat());

    let mut ioctls = vec![argument(1)];
    ioctls.extend(FILE_IOCTLS.iter().flat_map(|&request| when(BPF_JEQ, request, &[give(ALLOW)])));
    ioctls.push(mask(0xff00));
    ioctls.extend(when(BPF_JEQ, PLAIN_IOCTLS, &[give(ALLOW)]));
    on(&[libc::SYS_ioctl], &[ioctls, vec![give(fail(libc::ENOTTY))]].concat());

    program.push(give(ALLOW));
    program
}
