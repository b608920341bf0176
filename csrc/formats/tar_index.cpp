#include "tar_index.h"

#include <map>
#include <memory>

#include "tar.h"

namespace spdl_nodes::formats::tar {
namespace {

constexpr size_t kNone = -1;

struct Member {
  Kind kind;
  uint64_t offset, start, size, end;
};

// The archive's entries, before their links are resolved.
struct Listing {
  std::vector<Member> members;
  PackedNames names, links;
  std::string damage;
};

Bytes nth(const PackedNames& names, size_t i) {
  return Bytes(names.bytes).substr(names.offsets[i], names.offsets[i + 1] - names.offsets[i]);
}

Listing list(Source& source) {
  Listing listing;
  Entry entry;
  try {
    for (uint64_t offset = 0, wanted = kBlock;;) {
      const Bytes bytes = source.from(offset, wanted);
      const Found found = read_entry(bytes, offset, offset + bytes.size() == source.size(), entry);
      if (found == Found::kEnd) break;
      wanted = found == Found::kNeedsMore ? 2 * bytes.size() : kBlock;
      if (found == Found::kNeedsMore) continue;
      if (entry.end > source.size() - offset) fail_cut_off(entry, offset);
      if (!entry.name.empty() || entry.kind != Kind::kOther) {
        listing.members.push_back(
            {entry.kind, offset, offset + entry.start, entry.size, offset + entry.end});
        listing.names.add(entry.name);
        listing.links.add(entry.is_link() ? Bytes(entry.link) : Bytes());
      }
      offset += entry.end;
    }
  } catch (const FormatError& error) {
    listing.damage = error.what();
  }
  return listing;
}

// The folders that the archive would make, so that links resolve as they would on a disk.
class Tree {
 public:
  explicit Tree(const Listing& listing) : listing_(listing) {
    for (size_t i = 0; i < listing.members.size(); ++i) {
      // A hard link is whatever had its target's name when the link was written.
      size_t same = i;
      if (listing.members[i].kind == Kind::kHardLink)
        same = nodes_[add(nth(listing.links, i))].member;
      const size_t node = add(nth(listing.names, i));
      nodes_[node].member = same == kNone ? i : same;
      node_of_.push_back(node);
      same_as_.push_back(nodes_[node].member);
    }
    for (const size_t node : node_of_) {
      for (size_t at = node; at != kNone && !nodes_[at].exists; at = nodes_[at].parent) {
        nodes_[at].exists = true;
      }
    }
  }

  // The member that link `i` leads to. It is kNone for a folder that has no entry of its own, and
  // a link if there is no such member.
  size_t target(size_t i) {
    const size_t member = same_as_[i];
    if (listing_.members[member].kind != Kind::kSymbolicLink) return member;
    const size_t node = follow(nodes_[node_of_[i]].parent, nth(listing_.links, member), 0);
    return node == kNone ? i : nodes_[node].member;
  }

 private:
  static constexpr int kMaxLinkDepth = 40;

  struct Node {
    size_t parent = kNone, member = kNone;
    bool exists = false;
    // For a symbolic link: whether `leads_to` is known. Each is followed once, and loops end.
    bool followed = false;
    size_t leads_to = kNone;
  };

  static Bytes next_part(Bytes& path) {
    const Bytes part = path.substr(0, path.find('/'));
    path.remove_prefix(std::min(path.size(), part.size() + 1));
    return part == "." ? Bytes() : part;
  }

  size_t add(Bytes path) {
    size_t node = 0;
    while (!path.empty()) {
      const Bytes part = next_part(path);
      if (part.empty()) continue;
      const auto [place, is_new] = children_.try_emplace({node, part}, nodes_.size());
      if (is_new) nodes_.push_back({.parent = node});
      node = place->second;
    }
    return node;
  }

  size_t follow(size_t node, Bytes path, int depth) {
    if (path.empty() || depth > kMaxLinkDepth) return kNone;
    if (path.starts_with('/')) node = 0;
    while (!path.empty() && node != kNone) {
      const Bytes part = next_part(path);
      if (part == "..") {
        node = nodes_[node].parent;
      } else if (!part.empty()) {
        const auto place = children_.find({node, part});
        if (place == children_.end() || !nodes_[place->second].exists) return kNone;
        node = through_link(place->second, depth);
      }
    }
    return node;
  }

  size_t through_link(size_t number, int depth) {
    Node& node = nodes_[number];
    if (node.member == kNone || listing_.members[node.member].kind != Kind::kSymbolicLink) {
      return number;
    }
    if (!node.followed) {
      node.followed = true;
      node.leads_to = follow(node.parent, nth(listing_.links, node.member), depth + 1);
    }
    return node.leads_to;
  }

  const Listing& listing_;
  std::vector<Node> nodes_ = {{}};
  std::map<std::pair<size_t, Bytes>, size_t> children_;
  std::vector<size_t> node_of_, same_as_;
};

bool is_link(const Member& member) {
  return member.kind == Kind::kHardLink || member.kind == Kind::kSymbolicLink;
}

}  // namespace

Index build_index(Source& source) {
  const Listing listing = list(source);
  std::unique_ptr<Tree> tree;
  Index index = {{}, {}, {}, {}, {}, listing.damage};
  for (size_t i = 0; i < listing.members.size(); ++i) {
    size_t target = i;
    if (is_link(listing.members[i])) {
      if (!tree) tree = std::make_unique<Tree>(listing);
      if ((target = tree->target(i)) == kNone) continue;
    }
    const Member& data = listing.members[target];
    if (is_link(data) || data.kind == Kind::kSparse) {
      std::optional<std::string> link;
      if (is_link(data)) link = nth(listing.links, i);
      index.unreadable.push_back({std::string(nth(listing.names, i)), std::move(link),
                                  listing.members[i].offset, index.sizes.size()});
    }
    if (data.kind != Kind::kFile) continue;
    index.names.add(nth(listing.names, i));
    index.offsets.push_back(data.start);
    index.sizes.push_back(data.size);
    index.ends.push_back(listing.members[i].end);
  }
  return index;
}

}  // namespace spdl_nodes::formats::tar
