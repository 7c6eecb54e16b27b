//! A site's own etcd cluster of three members, for its coordinators.

use std::{net::IpAddr, path::PathBuf};

use super::{
    Lab,
    client::Client,
    process::{Process, command, program},
    until,
};

pub struct Cluster {
    pub members: [Option<Process>; 3],
    ips: [IpAddr; 3],
    home: PathBuf,
    scheme: &'static str,
}

impl Cluster {
    /// With `tls`, clients need a certificate.
    pub async fn start(lab: &Lab, tls: bool) -> Self {
        let ips = [61, 62, 63].map(|host| lab.host(host));
        lab.pki.server("site-etcd", ips);
        lab.pki.user("site-etcd-client", "coordinator", "none");
        let mut cluster =
            Self { members: Default::default(), ips, home: lab.path(""), scheme: if tls { "https" } else { "http" } };
        (0..3).for_each(|index| cluster.spawn(index));
        let healthy = async || cluster.client().try_get("/health").await.ok().filter(|reply| reply.code == 200);
        until("the site's etcd is healthy", healthy).await;
        cluster
    }

    pub fn client(&self) -> Client {
        let address = (self.ips[0], 2379).into();
        if self.scheme == "https" {
            Client::tls(address, Some(&self.home.join("site-etcd-client.pem")))
        } else {
            Client::plain(address)
        }
    }

    pub fn spawn(&mut self, index: usize) {
        let (ip, scheme) = (self.ips[index], self.scheme);
        let cluster =
            Vec::from_iter(self.ips.iter().enumerate().map(|(index, ip)| format!("m{index}=http://{ip}:2380")))
                .join(",");
        let mut flags = format!(
            "--name=m{index} --data-dir=site-etcd-{index} --initial-cluster={cluster} --listen-peer-urls=http://{ip}:2380 \
             --initial-advertise-peer-urls=http://{ip}:2380 --listen-client-urls={scheme}://{ip}:2379 \
             --advertise-client-urls={scheme}://{ip}:2379"
        );
        if scheme == "https" {
            flags += " --cert-file=site-etcd.pem --key-file=site-etcd.pem --client-cert-auth --trusted-ca-file=ca.crt";
        }
        let mut etcd = command(program("etcd"));
        etcd.current_dir(&self.home).args(flags.split(' '));
        self.members[index] = Some(Process::spawn(&mut etcd, &self.home.join(format!("site-etcd-{index}.log"))));
    }

    /// For a coordinator that tries the member `first` first.
    pub fn flags(&self, first: usize) -> Vec<String> {
        let urls =
            Vec::from_iter((first..first + 3).map(|index| format!("{}://{}:2379", self.scheme, self.ips[index % 3])));
        let mut flags =
            vec![format!("--coordinator-storage-addr={}", urls.join(",")), "--coordinator-storage-prefix=/site".into()];
        if self.scheme == "https" {
            let files = [("ca", "ca.crt"), ("cert", "site-etcd-client.pem"), ("key", "site-etcd-client.pem")];
            flags.extend(
                files.map(|(flag, file)| {
                    format!("--coordinator-storage-{flag}-file={}", self.home.join(file).display())
                }),
            );
        }
        flags
    }
}
